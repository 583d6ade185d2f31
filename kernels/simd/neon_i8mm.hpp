// Traits for Arm's NEON with the 8-bit matrix product.
#pragma once

#include "kernels/simd/neon.hpp"

namespace hostmoe::kernels {

struct NeonI8mmSimd : NeonDotSimd {
  static constexpr const char* kName = "neon_i8mm";

  // Of 32 registers, 12 hold a slice's sums and 12 the totals.
  static constexpr RegisterShape kMatrixShape = {.vectors = 4, .tokens = 6, .direct_tokens = 2, .direct_passes = 1};

  HOSTMOE_INLINE static I32 multiply_matrices(I32 sums, U32 inputs, U32 codes) {
    return settled(vmmlaq_s32(sums, bits_as<int8x16_t>(inputs), bits_as<int8x16_t>(codes)));
  }
};

}  // namespace hostmoe::kernels
