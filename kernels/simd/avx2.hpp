// Traits for AVX2 with FMA and F16C. portable.hpp says what each member means.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "kernels/compiler.hpp"
#include "kernels/scalar.hpp"
#include "kernels/simd/gather_by_lane.hpp"
#include "kernels/simd/shape.hpp"

namespace hostmoe::kernels {

struct Avx2Simd {
  static constexpr const char* kName = "avx2";
  static constexpr int kLanes = 8;

  // Of 16 registers, 8 or 12 hold sums and 2 hold weights; the rest are for the broadcast, the product and masks.
  static constexpr RegisterShape kIntegerShape = {.vectors = 2, .tokens = 4, .direct_tokens = 4, .direct_passes = 2};
  static constexpr RegisterShape kFloatShape = {.vectors = 2, .tokens = 6, .direct_tokens = 6, .direct_passes = 2};
  static constexpr bool kWideSums = false;
  static constexpr int kSplatCopies = 1;
  static constexpr bool kGathersByLane = true;

  using F32 = float __attribute__((vector_size(32)));
  using I32 = std::int32_t __attribute__((vector_size(32)));
  using U32 = std::uint32_t __attribute__((vector_size(32)));
  using Pairs = std::uint16_t __attribute__((vector_size(32)));

  HOSTMOE_INLINE static U32 broadcast(const void* word) {
    return bits_as<U32>(_mm256_set1_epi32(load<std::int32_t>(word)));
  }

  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

  // Left to choose the instruction's form, GCC moves the sums from register to register and spills some.
  HOSTMOE_INLINE static void accumulate(F32& sum, F32 a, F32 b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }

  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return broadcast(static_cast<const std::uint32_t*>(words) + index);
  }

  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, U32 operand, int /*index*/) {
    accumulate(sum, weights, bits_as<F32>(operand));
  }

  HOSTMOE_INLINE static Pairs dot(Pairs sums, U32 codes, U32 inputs) {
    return settled(sums + bits_as<Pairs>(_mm256_maddubs_epi16(raw(codes), raw(inputs))));
  }

  // The byte multiply's first operand is unsigned. 2 * 128 * 127 cannot saturate.
  HOSTMOE_INLINE static I32 dot_signed(I32 sums, U32 codes, U32 inputs) {
    return settled(sums + widen(bits_as<Pairs>(_mm256_maddubs_epi16(raw(inputs), raw(codes)))));
  }

  HOSTMOE_INLINE static I32 widen(Pairs sums) {
    return bits_as<I32>(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1)));
  }

  HOSTMOE_INLINE static I32 widen(Pairs sums, Pairs multiplier) {
    return bits_as<I32>(_mm256_madd_epi16(raw(sums), raw(multiplier)));
  }

  HOSTMOE_INLINE static I32 lone_byte(U32 words, int index) {
    if (index == 0 || index == 3)
      return bits_as<I32>(index == 0 ? words & 0xFF : words >> 24);  // This is one instruction too.
    return bits_as<I32>(_mm256_shuffle_epi8(raw(words), raw((U32{0, 4, 8, 12, 0, 4, 8, 12} + index) | 0x80808000)));
  }

  HOSTMOE_INLINE static Pairs spread_byte(U32 words, int index) {
    const U32 sources = (U32{0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x00010001 | 0x80008000;  // 0x80 gives zero
    return bits_as<Pairs>(_mm256_shuffle_epi8(raw(words), raw(sources)));
  }

  HOSTMOE_INLINE static U32 repeat_byte(U32 words, int index) {
    return bits_as<U32>(_mm256_shuffle_epi8(raw(words), raw((U32{0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x01010101)));
  }

  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    return bits_as<U32>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), raw(indices)));
  }

  HOSTMOE_INLINE static U32 load_quads(const std::byte* from, std::size_t stride) {
    return bits_as<U32>(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) {
    return bits_as<I32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }

  HOSTMOE_INLINE static U32 load_u16(const void* from) {
    return bits_as<U32>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

  HOSTMOE_INLINE static Pairs small_e4m3_to_f16(const void* from) {
    return bits_as<Pairs>(_mm256_cvtepi8_epi16(load<__m128i>(from))) << 7 & 0xBFFF;
  }

  // Each lane's word at `from` is two or four indices. On Zen 3 an entry takes 0.6 cycles this way, and 1.4 with the
  // gather instruction.
  template <const auto& Table, int Fields>
  HOSTMOE_INLINE static Several<U32, Fields> gather_fields(const void* from) {
    const auto* words = opaque(static_cast<const std::byte*>(from));
    const auto low = gather_four_lanes<Table, Fields>(words);
    const auto high = gather_four_lanes<Table, Fields>(words + 16);
    Several<U32, Fields> entries;
    HOSTMOE_UNROLL
    for (int i = 0; i < Fields; ++i) entries.at[i] = bits_as<U32>(_mm256_set_m128i(high.at[i], low.at[i]));
    return entries;
  }

  HOSTMOE_INLINE static void store_f16(std::uint16_t* to, F32 values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  HOSTMOE_INLINE static void store_i8(std::int8_t* to, I32 values) {
    const __m256i low_bytes = _mm256_shuffle_epi8(raw(values), _mm256_set1_epi32(0x0C080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1)));
  }

  HOSTMOE_INLINE static std::int32_t max_lane(I32 values) {
    __m128i largest = _mm_max_epi32(_mm256_castsi256_si128(raw(values)), _mm256_extracti128_si256(raw(values), 1));
    largest = _mm_max_epi32(largest, _mm_unpackhi_epi64(largest, largest));
    return _mm_cvtsi128_si32(_mm_max_epi32(largest, _mm_srli_epi64(largest, 32)));
  }

 private:
  template <class Vector>
  HOSTMOE_INLINE static __m256i raw(Vector vector) {
    return bits_as<__m256i>(vector);
  }

  // Pins an addition to its place. Left free, GCC computes a slice's products first and spills them all.
  template <class Vector>
  HOSTMOE_INLINE static Vector settled(Vector sums) {
    asm volatile("" : "+x"(sums));
    return sums;
  }
};

}  // namespace hostmoe::kernels
