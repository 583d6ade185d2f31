// Traits for AVX-512 with VNNI and VBMI, whose byte permutes look up 64 entries of a codebook at once.
#pragma once

#include "kernels/simd/avx512.hpp"

namespace hostmoe::kernels {

// One permute chooses among this many bytes.
inline constexpr int kPermutedBytes = 128;

// An entry of any codebook has at most 16 bits that matter, so two tables of bytes hold it. Where those bits are spread
// over all four bytes, an odd byte goes into the bits that the even one leaves free.
template <const auto& Codebook>
struct BytePlanes {
  static constexpr int kEntries = sizeof(Codebook) / sizeof(Codebook[0]);

  constexpr BytePlanes() {
    for (const std::uint32_t entry : Codebook) mask |= entry;
    const bool is_spread = mask > 0xFFFF;
    while (((mask >> 8 & 0xFF) << shift & mask & 0xFF) != 0) ++shift;
    for (int i = 0; i < kEntries; ++i) {
      const std::uint32_t joined = Codebook[i] | (Codebook[i] >> 8 & 0x00FF00FF) << shift;
      bytes[0][i] = static_cast<std::uint8_t>(joined);
      bytes[1][i] = static_cast<std::uint8_t>(joined >> (is_spread ? 16 : 8));
    }
  }

  alignas(64) std::uint8_t bytes[2][kEntries] = {};
  std::uint32_t mask = 0;
  int shift = 0;
};

template <const auto& Codebook>
inline constexpr BytePlanes<Codebook> kBytePlanes;

struct Avx512VbmiSimd : Avx512VnniSimd {
  static constexpr const char* kName = "avx512_vbmi";
  static constexpr bool kPermutesBytes = true;

  // Each byte of a lane gets the eight bits from that offset in the lane. Bits from beyond the lane are arbitrary.
  HOSTMOE_INLINE static U32 bytes_from(U32 words, int first, int second, int third, int fourth) {
    const std::uint64_t offsets = (first & 63) | (second & 63) << 8 | (third & 63) << 16 | (fourth & 63) << 24;
    const auto both = static_cast<long long>(offsets | (offsets + 0x20202020) << 32);
    return bits_as<U32>(_mm512_multishift_epi64_epi8(_mm512_set1_epi64(both), raw(words)));
  }

  // It ignores the top bit of each index.
  HOSTMOE_INLINE static U32 permute_bytes(const std::uint8_t* table, U32 indices, __mmask64 which = ~0ULL) {
    return bits_as<U32>(
        _mm512_mask2_permutex2var_epi8(load<__m512i>(table), raw(indices), which, load<__m512i>(table + 64)));
  }

  // The entries that the four bytes of `low` name. In a codebook of more than 256, the bytes of `pages` have each
  // index's bits from the eighth on.
  template <const auto& Codebook>
  HOSTMOE_INLINE static Several<U32, 4> gather_bytes(U32 low, U32 pages) {
    constexpr const auto& kPlanes = kBytePlanes<Codebook>;
    constexpr int kPages = BytePlanes<Codebook>::kEntries / kPermutedBytes;
    U32 planes[2] = {low, low};
    HOSTMOE_UNROLL
    for (int page = 0; page < kPages; ++page) {
      const __mmask64 on_page = kPages > 2
                                    ? _mm512_cmpeq_epi8_mask(raw(pages), _mm512_set1_epi8(static_cast<char>(page)))
                                : page == 0 ? _mm512_testn_epi8_mask(raw(low), _mm512_set1_epi8(-128))
                                            : _mm512_test_epi8_mask(raw(low), _mm512_set1_epi8(-128));
      HOSTMOE_UNROLL
      for (int i = 0; i < 2; ++i)
        planes[i] = permute_bytes(kPlanes.bytes[i] + page * kPermutedBytes, planes[i], on_page);
    }
    const U32 halves[2] = {(planes[0] & 0x00FF00FF) | bits_as<U32>(bits_as<Pairs>(planes[1]) << 8),
                           bits_as<U32>(bits_as<Pairs>(planes[0]) >> 8) | (planes[1] & 0xFF00FF00)};
    Several<U32, 4> entries;
    HOSTMOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int at = i / 2 * 16;
      entries.at[i] =
          kPlanes.mask > 0xFFFF
              ? bytes_from(halves[i % 2], at, at + kPlanes.shift, at + 8, at + 8 + kPlanes.shift) & kPlanes.mask
              : halves[i % 2] >> at & 0xFFFF;
    }
    return entries;
  }
};

}  // namespace hostmoe::kernels
