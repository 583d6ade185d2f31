// What the CPU offers and the operating system permits.
#pragma once

#include <string>

namespace hostmoe::kernels {

// Asks Linux to let this process use AMX's registers, which enlarges its signal frames for good. Returns why AMX cannot
// be used, or nothing.
std::string enable_amx();

// Each stands for all that its target is compiled with.
struct CpuFeatures {
  bool baseline = true;
  bool sse4 = false;
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512 = false;
  bool avx512_vnni = false;
  bool avx512_vbmi = false;
  bool avx512_bf16 = false;
  bool amx = false;
  bool neon_dot = false;
  bool neon_i8mm = false;

  bool intel = false;
  bool amd = false;
  bool zen5_or_later = false;

  std::string (*enable_amx)() = kernels::enable_amx;
};

CpuFeatures detect_cpu_features();

}  // namespace hostmoe::kernels
