// Traits for Arm's NEON with the dot product. What the compiler gets right from plain C++ is inherited.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/portable.hpp"

namespace hostmoe::kernels {

struct NeonDotSimd : PortableSimd {
  static constexpr const char* kName = "neon_dot";

  // A panel is four vectors, so of 32 registers 16 or 24 hold sums and 4 hold weights.
  static constexpr int kIntegerTokens = 4;
  static constexpr int kFloatTokens = 6;
  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = 0;

  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, const float* input) {
    asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(weights), "w"(broadcast(input)));
  }

  HOSTMOE_INLINE static I32 dot_wide(I32 sums, U32 codes, const std::int8_t* inputs) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(broadcast(inputs)));
    return sums;
  }

  HOSTMOE_INLINE static I32 widen(Pairs sums, Pairs multiplier) {
    return vpaddlq_s16(bits_as<int16x8_t>(sums)) * (bits_as<I32>(multiplier) >> 16);
  }

  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    return bits_as<U32>(vqtbl1q_u8(vld1q_u8(table), bits_as<uint8x16_t>(indices)));
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) { return bits_as<I32>(vmovl_u16(four_bytes(from))); }

  HOSTMOE_INLINE static U32 load_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

  HOSTMOE_INLINE static F32 load_small_e4m3(const void* from) {
    const uint16x4_t bits = four_bytes(from);
    return vcvt_f32_f16(vreinterpret_f16_u16(vshl_n_u16(vadd_u16(bits, vand_u16(bits, vdup_n_u16(0x80))), 7)));
  }

  HOSTMOE_INLINE static void store_f16(std::uint16_t* to, F32 values) { store(to, vcvt_f16_f32(values)); }

  HOSTMOE_INLINE static std::int32_t max_lane(I32 values) { return vmaxvq_s32(values); }

 private:
  HOSTMOE_INLINE static uint16x4_t four_bytes(const void* from) {
    return vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(load<std::uint32_t>(from)))));
  }
};

}  // namespace hostmoe::kernels
