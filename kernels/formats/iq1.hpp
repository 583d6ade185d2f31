// Each 8 columns are one of 2,048 patterns of -1, 0 and 1, all shifted up or down by an eighth.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

// An fp16 scale; the low 8 bits of 32 indices; then 16 bits for each slice: the top 3 bits of its four indices, a 3-bit
// multiplier and the shift's sign.
struct Iq1SFormat : CodebookBase<Iq1SFormat, Iq1WideFormat> {
  static constexpr Format kId = Format::iq1_s;
  static constexpr const char* kName = "iq1_s";
  static constexpr int kBlockBytes = 50;
  static constexpr Field kFields[] = {{2, 1}, {4, 12}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kRestAt = 34;

  HOSTMOE_INLINE static auto indices(auto block, int slice) {
    return join_indices<3, 3>(block, block.word(kIndicesAt + 4 * slice), element<16>(block, kRestAt, slice));
  }

  HOSTMOE_INLINE static auto octets(auto block, int /*slice*/, const auto& indices) {
    return entries_of<kIq1Codebook>(block, indices);
  }

  HOSTMOE_INLINE static auto shifts(auto block, int slice) {
    return -(element<16>(block, kRestAt, slice) >> 15) & 0x00030003;
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) {
    return (element<16>(block, kRestAt, slice) >> 12 & 7) * 0x11;
  }
};

// The low 8 bits of 32 indices; a nibble for each, with its top 3 bits and its shift's sign; then 16 bits for each two
// slices: four 3-bit multipliers and a nibble of the fp16 scale.
struct Iq1MFormat : CodebookBase<Iq1MFormat, Iq1WideFormat> {
  static constexpr Format kId = Format::iq1_m;
  static constexpr const char* kName = "iq1_m";
  static constexpr int kBlockBytes = 56;
  static constexpr Field kFields[] = {{4, 14}};

  static constexpr int kNibblesAt = 32;
  static constexpr int kScalesAt = 48;

  HOSTMOE_INLINE static auto indices(auto block, int slice) {
    return join_indices<3, 4>(block, block.word(4 * slice), element<16>(block, kNibblesAt, slice));
  }

  HOSTMOE_INLINE static auto octets(auto block, int /*slice*/, const auto& indices) {
    return entries_of<kIq1Codebook>(block, indices);
  }

  HOSTMOE_INLINE static auto shifts(auto block, int slice) {
    const auto nibbles = element<16>(block, kNibblesAt, slice);
    const auto by_half = (nibbles >> 3 & 0x0101) | (nibbles << 9 & 0x01010000);
    return (by_half | by_half >> 7) & 0x00030003;
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) {
    const auto both = element<16>(block, kScalesAt, slice / 2) >> slice % 2 * 6;
    return (both & 7) | (both << 1 & 0x70);
  }

  HOSTMOE_INLINE static auto scale_bits(auto block) {
    return element<4>(block, kScalesAt, 3) | element<4>(block, kScalesAt, 7) << 4 |
           element<4>(block, kScalesAt, 11) << 8 | element<4>(block, kScalesAt, 15) << 12;
  }
};

}  // namespace hostmoe::kernels
