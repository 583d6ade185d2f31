// Traits for AVX2 with AVX-VNNI: Alder Lake and later desktop cores, which lack AVX-512.
#pragma once

#include "kernels/simd/avx2.hpp"

namespace hostmoe::kernels {

struct AvxVnniSimd : Avx2Simd {
  static constexpr const char* kName = "avx_vnni";
  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = 128;

  // Of 16 registers, 6 hold a slice's sums and 6 the totals.
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 3, .direct_tokens = 2, .direct_passes = 2};

  HOSTMOE_INLINE static U32 load_splat(const void* copies) {
    U32 splat;
    asm volatile("vpbroadcastd %1, %0" : "=x"(splat) : "m"(*static_cast<const char(*)[4]>(copies)));
    return splat;
  }

  // Loading a scale again for each group is free; keeping it would spill.
  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return load_splat(static_cast<const std::uint32_t*>(words) + index);
  }

  HOSTMOE_INLINE static I32 dot_bytes(I32 sums, U32 codes, U32 operand, int /*index*/) {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(operand));
    return sums;
  }
};

}  // namespace hostmoe::kernels
