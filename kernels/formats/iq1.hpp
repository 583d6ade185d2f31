// Each 8 columns are one of 2,048 patterns of -1, 0 and 1, all shifted up or down by an eighth.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

HOSTMOE_INLINE auto iq1_octet(auto block, auto low_bits, auto high_bits, auto shifted_down) {
  return block.template entry<kIq1Codebook>(low_bits | high_bits << 8) | (-shifted_down & 0x88888888);
}

// An fp16 scale; the low 8 bits of 32 indices; then 16 bits for each slice: the top 3 bits of its four indices, a 3-bit
// multiplier and the shift's sign.
struct Iq1SFormat : CodebookBase<Iq1SFormat, Iq1WideFormat> {
  static constexpr Format kId = Format::iq1_s;
  static constexpr const char* kName = "iq1_s";
  static constexpr int kBlockBytes = 50;
  static constexpr Field kFields[] = {{2, 1}, {4, 12}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kRestAt = 34;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    const auto rest = element<16>(block, kRestAt, slice);
    return iq1_octet(block, element<8>(block, kIndicesAt + 4 * slice, index), rest >> 3 * index & 7, rest >> 15);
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

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    const auto rest = element<16>(block, kNibblesAt, slice) >> 4 * index;
    return iq1_octet(block, element<8>(block, 4 * slice, index), rest & 7, rest >> 3 & 1);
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
