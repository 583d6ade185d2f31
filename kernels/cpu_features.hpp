// What the CPU offers and the operating system permits.
#pragma once

namespace hostmoe::kernels {

// Each stands for all that its target is compiled with.
struct CpuFeatures {
  bool baseline = true;
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512 = false;
  bool avx512_vnni = false;
  bool neon_dot = false;
};

CpuFeatures detect_cpu_features();

}  // namespace hostmoe::kernels
