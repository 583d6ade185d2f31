#include "kernels/cpu_features.hpp"

#include <cerrno>
#include <system_error>

#include "kernels/onednn/choice.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace hostmoe::kernels {

std::string enable_amx() {
#if defined(__x86_64__)
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack. The call fails before Linux 5.16, where the
  // system does not save the tiles, and while a thread has an alternate signal stack that is too small for them.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    return "the kernel refuses AMX's registers (" + std::generic_category().message(errno) + ")";
  }
#endif
  return onednn_runs_amx() ? "" : "oneDNN " + onednn_version() + " is built or set not to use AMX";
}

CpuFeatures detect_cpu_features() {
  CpuFeatures has;
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the registers. CPUID is read only for what no library at
  // hand knows: Clang 14's builtin lacks F16C, AVX-VNNI, AMX and Zen 5, and Debian 12's cpuinfo lacks the last three
  // and I8MM.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __builtin_cpu_init();
  has.sse4 = __builtin_cpu_supports("ssse3") && __builtin_cpu_supports("sse4.1");
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  // Leaf 7 first tells its last subleaf. GCC and Clang disagree on the name of the bit.
  constexpr unsigned kAvxVnni = 1U << 4;
  has.avx_vnni = has.avx2 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && eax >= 1 &&
                 __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & kAvxVnni) != 0;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.avx512_vbmi = has.avx512_vnni && __builtin_cpu_supports("avx512vbmi");
  has.avx512_bf16 = has.avx512_vbmi && __builtin_cpu_supports("avx512bf16");
  has.intel = __builtin_cpu_is("intel");
  has.amd = __builtin_cpu_is("amd");
  // On AMD, the family is the sum of two fields. GCC 12 has no name for Zen 5's.
  constexpr unsigned kZen5Family = 0x1A;
  has.zen5_or_later =
      has.amd && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 8 & 0xF) + (eax >> 20 & 0xFF) >= kZen5Family;
  constexpr unsigned kAmxBf16TileInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  has.amx = has.avx512_bf16 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
            (edx & kAmxBf16TileInt8) == kAmxBf16TileInt8;
#elif defined(__aarch64__)
  has.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  has.neon_i8mm = has.neon_dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#endif
  return has;
}

}  // namespace hostmoe::kernels
