// Traits for Arm's NEON with the dot product. What the compiler gets right from plain C++ is inherited.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/portable.hpp"

namespace hostmoe::kernels {

struct NeonDotSimd : PortableSimd {
  static constexpr const char* kName = "neon_dot";

  // A panel is four vectors. Of 32 registers, 16 or 20 hold sums, and each token's inputs take one.
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 4, .direct_tokens = 2, .direct_passes = 1};
  static constexpr RegisterShape kFloatShape = {.vectors = 4, .tokens = 5, .direct_tokens = 5, .direct_passes = 2};
  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = 0;

  // Loading with a broadcast would take a turn on the pipes that multiply, and so would copying a register.
  static constexpr int kSplatCopies = 4;

  HOSTMOE_INLINE static U32 load_splat(const void* copies) {
    U32 splat;
    asm volatile("ldr %q0, %1" : "=w"(splat) : "m"(*static_cast<const char(*)[16]>(copies)));
    return splat;
  }

  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

  // Left to choose the instruction's form, GCC copies sums and spreads lanes in instructions of their own.
  HOSTMOE_INLINE static void accumulate(F32& sum, F32 a, F32 b) {
    asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  }

  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return vld1q_u32(static_cast<const std::uint32_t*>(words) + index / 4 * 4);
  }

  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, U32 operand, int index) {
    if (index % 4 == 0) asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(weights), "w"(operand));
    if (index % 4 == 1) asm volatile("fmla %0.4s, %1.4s, %2.s[1]" : "+w"(sum) : "w"(weights), "w"(operand));
    if (index % 4 == 2) asm volatile("fmla %0.4s, %1.4s, %2.s[2]" : "+w"(sum) : "w"(weights), "w"(operand));
    if (index % 4 == 3) asm volatile("fmla %0.4s, %1.4s, %2.s[3]" : "+w"(sum) : "w"(weights), "w"(operand));
  }

  HOSTMOE_INLINE static I32 dot_bytes(I32 sums, U32 codes, U32 operand, int step) {
    const auto four = bits_as<int8x16_t>(operand);
    const auto weights = bits_as<int8x16_t>(codes);
    return settled(step % 4 == 0   ? vdotq_laneq_s32(sums, weights, four, 0)
                   : step % 4 == 1 ? vdotq_laneq_s32(sums, weights, four, 1)
                   : step % 4 == 2 ? vdotq_laneq_s32(sums, weights, four, 2)
                                   : vdotq_laneq_s32(sums, weights, four, 3));
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) { return bits_as<I32>(vmovl_u16(four_bytes(from))); }

  HOSTMOE_INLINE static U32 load_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

  HOSTMOE_INLINE static Pairs small_e4m3_to_f16(const void* from) {
    return bits_as<Pairs>(vshll_n_s8(load<int8x8_t>(from), 7)) & 0xBFFF;
  }

  HOSTMOE_INLINE static void store_f16(std::uint16_t* to, F32 values) { store(to, vcvt_f16_f32(values)); }

  HOSTMOE_INLINE static std::int32_t max_lane(I32 values) { return vmaxvq_s32(values); }

 protected:
  template <class Vector>
  HOSTMOE_INLINE static Vector settled(Vector sums) {
    asm volatile("" : "+w"(sums));
    return sums;
  }

 private:
  HOSTMOE_INLINE static uint16x4_t four_bytes(const void* from) {
    return vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(load<std::uint32_t>(from)))));
  }
};

}  // namespace hostmoe::kernels
