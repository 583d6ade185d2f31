// Traits for AVX-512 F, BW, DQ and VL, without and with VNNI. portable.hpp says what each member means.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "kernels/compiler.hpp"
#include "kernels/scalar.hpp"
#include "kernels/simd/shape.hpp"

namespace hostmoe::kernels {

// A table in half the words: the second half of its entries lies in the bits that the first leaves free.
template <const auto& Table>
struct FoldedTable {
  static constexpr int kHalf = sizeof(Table) / sizeof(Table[0]) / 2;

  // It does not compile for a table with too few free bits.
  constexpr FoldedTable() {
    for (const std::uint32_t entry : Table) mask |= entry;
    while ((mask << shift & mask) != 0 || mask << shift >> shift != mask) ++shift;
    for (int i = 0; i < kHalf; ++i) words[i] = Table[i] | Table[kHalf + i] << shift;
  }

  alignas(64) std::uint32_t words[kHalf] = {};
  std::uint32_t mask = 0;
  int shift = 0;
};

template <const auto& Table>
inline constexpr FoldedTable<Table> kFoldedTable;

struct Avx512Simd {
  static constexpr const char* kName = "avx512";
  static constexpr int kLanes = 16;

  // A panel is one vector. A token takes three of the 32 registers in the integer kernel. Staged floats come in two
  // panels, which halves the broadcasts; the general registers for their inputs run out first.
  static constexpr RegisterShape kIntegerShape = {.vectors = 1, .tokens = 6, .direct_tokens = 6, .direct_passes = 3};
  static constexpr RegisterShape kFloatShape = {.vectors = 2, .tokens = 8, .direct_tokens = 8, .direct_passes = 1};
  static constexpr bool kWideSums = false;
  static constexpr int kSplatCopies = 1;
  static constexpr bool kGathersByLane = false;

  using F32 = float __attribute__((vector_size(64)));
  using I32 = std::int32_t __attribute__((vector_size(64)));
  using U32 = std::uint32_t __attribute__((vector_size(64)));
  using Pairs = std::uint16_t __attribute__((vector_size(64)));

  HOSTMOE_INLINE static U32 broadcast(const void* word) {
    return bits_as<U32>(_mm512_set1_epi32(load<std::int32_t>(word)));
  }

  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

  HOSTMOE_INLINE static void accumulate(F32& sum, F32 a, F32 b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }

  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return broadcast(static_cast<const std::uint32_t*>(words) + index);
  }

  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, U32 operand, int /*index*/) {
    accumulate(sum, weights, bits_as<F32>(operand));
  }

  HOSTMOE_INLINE static Pairs dot(Pairs sums, U32 codes, U32 inputs) {
    return settled(sums + bits_as<Pairs>(_mm512_maddubs_epi16(raw(codes), raw(inputs))));
  }

  HOSTMOE_INLINE static I32 dot_signed(I32 sums, U32 codes, U32 inputs) {
    return settled(sums + widen(bits_as<Pairs>(_mm512_maddubs_epi16(raw(inputs), raw(codes)))));
  }

  HOSTMOE_INLINE static I32 widen(Pairs sums) { return widen(sums, Pairs{} + 1); }

  HOSTMOE_INLINE static I32 widen(Pairs sums, Pairs multiplier) {
    return bits_as<I32>(_mm512_madd_epi16(raw(sums), raw(multiplier)));
  }

  HOSTMOE_INLINE static I32 lone_byte(U32 words, int index) {
    if (index == 0 || index == 3)
      return bits_as<I32>(index == 0 ? words & 0xFF : words >> 24);  // This is one instruction too.
    return bits_as<I32>(_mm512_shuffle_epi8(
        raw(words), raw((U32{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + index) | 0x80808000)));
  }

  HOSTMOE_INLINE static Pairs spread_byte(U32 words, int index) {
    const U32 sources = (U32{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x00010001 | 0x80008000;
    return bits_as<Pairs>(_mm512_shuffle_epi8(raw(words), raw(sources)));
  }

  HOSTMOE_INLINE static U32 repeat_byte(U32 words, int index) {
    const U32 sources = (U32{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + index) * 0x01010101;
    return bits_as<U32>(_mm512_shuffle_epi8(raw(words), raw(sources)));
  }

  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    return bits_as<U32>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), raw(indices)));
  }

  // Masked broadcasts leave the shuffle port free.
  HOSTMOE_INLINE static U32 load_quads(const std::byte* from, std::size_t stride) {
    __m512i quads = _mm512_castsi128_si512(load<__m128i>(from));
    HOSTMOE_UNROLL
    for (int i = 1; i < 4; ++i)
      quads = _mm512_mask_broadcast_i32x4(quads, 15 << 4 * i, load<__m128i>(from + i * stride));
    return bits_as<U32>(quads);
  }

  // What load_quads gives at `from`, and 16 bytes further on.
  HOSTMOE_INLINE static void load_strip_pairs(const std::byte* from, std::size_t stride, U32& first, U32& second) {
    const __m512i low =
        _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(from)), load<__m256i>(from + stride), 1);
    const __m512i high = _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(from + 2 * stride)),
                                            load<__m256i>(from + 3 * stride), 1);
    first = bits_as<U32>(_mm512_shuffle_i32x4(low, high, 0x88));
    second = bits_as<U32>(_mm512_shuffle_i32x4(low, high, 0xDD));
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) {
    return bits_as<I32>(_mm512_cvtepu8_epi32(load<__m128i>(from)));
  }

  HOSTMOE_INLINE static U32 load_u16(const void* from) {
    return bits_as<U32>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

  HOSTMOE_INLINE static Pairs small_e4m3_to_f16(const void* from) {
    return bits_as<Pairs>(_mm512_cvtepi8_epi16(load<__m256i>(from))) << 7 & 0xBFFF;
  }

  // On Skylake-SP, permuting wins up to 256 words.
  template <const auto& Table>
  HOSTMOE_INLINE static U32 gather(U32 indices) {
    constexpr int kHalf = FoldedTable<Table>::kHalf;
    if constexpr (kHalf <= 256) {
      constexpr const auto& kFolded = kFoldedTable<Table>;
      const auto both = bits_as<U32>(select<kHalf>(kFolded.words, raw(indices)));
      return ((indices & kHalf) != 0 ? both >> kFolded.shift : both) & kFolded.mask;
    } else {
      return bits_as<U32>(_mm512_i32gather_epi32(raw(indices), Table, 4));
    }
  }

  HOSTMOE_INLINE static void store_f16(std::uint16_t* to, F32 values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  HOSTMOE_INLINE static void store_i8(std::int8_t* to, I32 values) { store(to, _mm512_cvtepi32_epi8(raw(values))); }

  HOSTMOE_INLINE static std::int32_t max_lane(I32 values) { return _mm512_reduce_max_epi32(raw(values)); }

 protected:
  template <int Size>
  HOSTMOE_INLINE static __m512i select(const std::uint32_t* table, __m512i indices) {
    if constexpr (Size == 2 * kLanes) {
      return _mm512_permutex2var_epi32(load<__m512i>(table), indices, load<__m512i>(table + kLanes));
    } else {
      return _mm512_mask_blend_epi32(_mm512_test_epi32_mask(indices, _mm512_set1_epi32(Size / 2)),
                                     select<Size / 2>(table, indices), select<Size / 2>(table + Size / 2, indices));
    }
  }

  template <class Vector>
  HOSTMOE_INLINE static __m512i raw(Vector vector) {
    return bits_as<__m512i>(vector);
  }

  template <class Vector>
  HOSTMOE_INLINE static Vector settled(Vector sums) {
    asm volatile("" : "+v"(sums));
    return sums;
  }
};

struct Avx512VnniSimd : Avx512Simd {
  static constexpr const char* kName = "avx512_vnni";
  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = 128;

  // Of 32 registers, 12 hold a slice's sums and 12 the totals. Staging loses more to waiting for memory than it saves,
  // until there are some 20 tokens.
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 6, .direct_tokens = 6, .direct_passes = 3};

  // On Zen 4, vbroadcastss in its place costs the kernel a third of its speed.
  HOSTMOE_INLINE static U32 load_splat(const void* copies) {
    U32 splat;
    asm volatile("vpbroadcastd %1, %0" : "=v"(splat) : "m"(*static_cast<const char(*)[4]>(copies)));
    return splat;
  }

  // Loading a scale again for each group is free; keeping it would spill.
  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return load_splat(static_cast<const std::uint32_t*>(words) + index);
  }

  HOSTMOE_INLINE static I32 dot_bytes(I32 sums, U32 codes, U32 operand, int /*index*/) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(operand));
    return sums;
  }
};

}  // namespace hostmoe::kernels
