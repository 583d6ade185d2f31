// Traits for AVX-512 with VNNI, BF16 and VBMI, and for the same beside AMX.
#pragma once

#include "kernels/simd/avx512_vbmi.hpp"

namespace hostmoe::kernels {

struct alignas(64) ByteTable {
  consteval explicit ByteTable(auto entry) {
    for (int i = 0; i < 64; ++i) bytes[i] = static_cast<std::uint8_t>(entry(i));
  }

  std::uint8_t bytes[64] = {};
};

// A byte of the bf16 for 64 E4M3 magnitudes over kE4m3Factor.
consteval ByteTable small_e4m3_bytes(int first_code, int byte) {
  return ByteTable([=](int i) {
    const int exponent = (first_code + i) / 8;
    const int steps = exponent == 0 ? i % 8 : (8 + i % 8) << (exponent - 1);
    return __builtin_bit_cast(std::uint32_t, static_cast<float>(steps) * 0x1p-9F / kE4m3Factor) >> (16 + 8 * byte);
  });
}

constexpr ByteTable kLowBytes[] = {small_e4m3_bytes(0, 0), small_e4m3_bytes(64, 0)};
constexpr ByteTable kHighBytes[] = {small_e4m3_bytes(0, 1), small_e4m3_bytes(64, 1)};

// Gives each 16 bytes four rows: their first two columns, and then their last two.
constexpr ByteTable kPairOrder([](int i) { return (i % 16 / 8 * 2 + i % 2) * 16 + i / 16 * 4 + i % 8 / 2; });

// The 16-bit words of the two halves, in turns.
constexpr ByteTable kZipOrder([](int i) { return i % 4 / 2 * 32 + i / 4 * 2 + i % 2; });

struct Avx512Bf16Simd : Avx512VbmiSimd {
  static constexpr const char* kName = "avx512_bf16";
  static constexpr bool kHasAmx = false;

  HOSTMOE_INLINE static F32 dot_bf16(F32 sums, U32 weights, U32 inputs) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }

  // Both bytes are looked up: moving the bits would give subnormals, which the dot product takes for zero.
  HOSTMOE_INLINE static U32 load_small_e4m3_pair(const void* four_columns, int pair) {
    const __m512i codes = _mm512_permutexvar_epi8(raw(kPairOrder), load<__m512i>(four_columns));
    const __m512i low = _mm512_permutex2var_epi8(raw(kLowBytes[0]), codes, raw(kLowBytes[1]));
    const __m512i high =
        _mm512_permutex2var_epi8(raw(kHighBytes[0]), codes, raw(kHighBytes[1])) | (codes & _mm512_set1_epi8(-128));
    return bits_as<U32>(pair == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high));
  }

  HOSTMOE_INLINE static U32 to_bf16_pair(F32 even, F32 odd) {
    return bits_as<U32>(_mm512_permutexvar_epi8(raw(kZipOrder), raw(_mm512_cvtne2ps_pbh(odd, even))));
  }
};

struct AmxSimd : Avx512Bf16Simd {
  static constexpr const char* kName = "amx";
  static constexpr bool kHasAmx = true;
};

}  // namespace hostmoe::kernels
