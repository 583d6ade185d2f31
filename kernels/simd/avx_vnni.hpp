// Traits for AVX2 with AVX-VNNI: Alder Lake and later desktop cores, which lack AVX-512.
#pragma once

#include "kernels/simd/avx2.hpp"

namespace hostmoe::kernels {

struct AvxVnniSimd : Avx2Simd {
  static constexpr const char* kName = "avx_vnni";
  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = 128;

  HOSTMOE_INLINE static I32 dot_wide(I32 sums, U32 codes, const std::int8_t* inputs) {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(broadcast(inputs)));
    return sums;
  }
};

}  // namespace hostmoe::kernels
