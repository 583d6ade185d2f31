#include "kernels/cpu_features.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace hostmoe::kernels {

CpuFeatures detect_cpu_features() {
  CpuFeatures has;
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the registers. Clang 14's lacks F16C and AVX-VNNI.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __builtin_cpu_init();
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  // Leaf 7 first tells its last subleaf. GCC and Clang disagree on the name of the bit.
  constexpr unsigned kAvxVnni = 1U << 4;
  has.avx_vnni = has.avx2 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && eax >= 1 &&
                 __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & kAvxVnni) != 0;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  has.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return has;
}

}  // namespace hostmoe::kernels
