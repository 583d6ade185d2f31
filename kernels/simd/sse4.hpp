// Traits for x86 CPUs that have SSE4.1 but not AVX2. What the compiler gets right from plain C++ is inherited.
#pragma once

#include <smmintrin.h>

#include "kernels/simd/gather_by_lane.hpp"
#include "kernels/simd/portable.hpp"

namespace hostmoe::kernels {

struct Sse4Simd : PortableSimd {
  static constexpr const char* kName = "sse4";

  // Of 16 registers, 8 hold sums and 4 hold weights.
  static constexpr RegisterShape kIntegerShape = {.vectors = 4, .tokens = 2, .direct_tokens = 2, .direct_passes = 1};
  static constexpr bool kGathersByLane = true;

  // Left free, GCC converts and scales all of a block's sums at its end, and keeps them on the stack until then.
  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return settled(a * b + c); }

  HOSTMOE_INLINE static Pairs dot(Pairs sums, U32 codes, U32 inputs) {
    return settled(sums + bits_as<Pairs>(_mm_maddubs_epi16(raw(codes), raw(inputs))));
  }

  HOSTMOE_INLINE static I32 dot_signed(I32 sums, U32 codes, U32 inputs) {
    return settled(sums + widen(bits_as<Pairs>(_mm_maddubs_epi16(raw(inputs), raw(codes)))));
  }

  HOSTMOE_INLINE static I32 widen(Pairs sums) { return widen(sums, Pairs{} + 1); }

  HOSTMOE_INLINE static I32 widen(Pairs sums, Pairs multiplier) {
    return bits_as<I32>(_mm_madd_epi16(raw(sums), raw(multiplier)));
  }

  HOSTMOE_INLINE static I32 lone_byte(U32 words, int index) {
    return bits_as<I32>(pick_bytes(words, byte_of_lanes(index) | 0x80808000));
  }

  HOSTMOE_INLINE static Pairs spread_byte(U32 words, int index) {
    return bits_as<Pairs>(pick_bytes(words, byte_of_lanes(index) * 0x00010001 | 0x80008000));
  }

  HOSTMOE_INLINE static U32 repeat_byte(U32 words, int index) {
    return pick_bytes(words, byte_of_lanes(index) * 0x01010101);
  }

  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    return pick_bytes(load<U32>(table), indices);
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) {
    return bits_as<I32>(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<std::int32_t>(from))));
  }

  HOSTMOE_INLINE static U32 load_u16(const void* from) {
    return bits_as<U32>(_mm_cvtepu16_epi32(_mm_loadu_si64(from)));
  }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return from_f16_bits(load_u16(from)); }

  HOSTMOE_INLINE static Pairs small_e4m3_to_f16(const void* from) {
    return bits_as<Pairs>(_mm_cvtepi8_epi16(_mm_loadu_si64(from))) << 7 & 0xBFFF;
  }

  template <const auto& Table, int Fields>
  HOSTMOE_INLINE static Several<U32, Fields> gather_fields(const void* from) {
    return bits_as<Several<U32, Fields>>(gather_four_lanes<Table, Fields>(opaque(static_cast<const std::byte*>(from))));
  }

  HOSTMOE_INLINE static void store_i8(std::int8_t* to, I32 values) {
    store(to, pick_bytes(bits_as<U32>(values), U32{} + 0x0C080400)[0]);
  }

 private:
  HOSTMOE_INLINE static U32 byte_of_lanes(int index) { return U32{0, 4, 8, 12} + index; }

  // A source of 0x80 gives zero.
  HOSTMOE_INLINE static U32 pick_bytes(U32 bytes, U32 sources) {
    return bits_as<U32>(_mm_shuffle_epi8(raw(bytes), raw(sources)));
  }

  template <class Vector>
  HOSTMOE_INLINE static __m128i raw(Vector vector) {
    return bits_as<__m128i>(vector);
  }

  // Pins an addition to its place. Left free, GCC computes a slice's products first and spills them all.
  template <class Vector>
  HOSTMOE_INLINE static Vector settled(Vector sums) {
    asm volatile("" : "+x"(sums));
    return sums;
  }
};

}  // namespace hostmoe::kernels
