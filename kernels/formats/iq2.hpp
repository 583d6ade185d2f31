// Each 8 columns are a pattern of three magnitudes, with signs of their own. Every block starts with an fp16 scale.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

// Two words for each slice: four indices, then 7 signs for each of them and a 4-bit multiplier.
struct Iq2XxsFormat : CodebookBase<Iq2XxsFormat, Iq2WideFormat> {
  static constexpr Format kId = Format::iq2_xxs;
  static constexpr const char* kName = "iq2_xxs";
  static constexpr int kBlockBytes = 66;
  static constexpr Field kFields[] = {{2, 1}, {4, 16}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kSignsAt = 6;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    return block.template entry_at<kIq2XxsCodebook>(kIndicesAt + 8 * slice, index) |
           minus_signs(block, even_sign_bytes(block.word(kSignsAt + 8 * slice)), index);
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) {
    return (block.word(kSignsAt + 8 * slice) >> 28) * 0x11;
  }
};

// A 9-bit index and 7 signs for each 8 columns; then a 4-bit multiplier for each 16.
struct Iq2XsFormat : CodebookBase<Iq2XsFormat, Iq2WideFormat> {
  static constexpr Format kId = Format::iq2_xs;
  static constexpr const char* kName = "iq2_xs";
  static constexpr int kBlockBytes = 74;
  static constexpr Field kFields[] = {{2, 1}, {4, 18}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kMultipliersAt = 66;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    const auto two = block.word(kIndicesAt + 8 * slice + index / 2 * 4);
    return block.template entry<kIq2XsCodebook>(two >> index % 2 * 16 & 511) |
           minus_signs(block, with_parity(two >> 9 & 0x007F007F), index % 2 * 2);
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return element<8>(block, kMultipliersAt, slice); }
};

// The low 8 bits of 32 indices; 256 signs; the indices' top 2 bits; then a 4-bit multiplier for each 16 columns.
struct Iq2SFormat : CodebookBase<Iq2SFormat, Iq2WideFormat> {
  static constexpr Format kId = Format::iq2_s;
  static constexpr const char* kName = "iq2_s";
  static constexpr int kBlockBytes = 82;
  static constexpr Field kFields[] = {{2, 1}, {4, 20}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kSignsAt = 34;
  static constexpr int kTopBitsAt = 66;
  static constexpr int kMultipliersAt = 74;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    const auto top_bits = element<8>(block, kTopBitsAt, slice) << (8 - 2 * index) & 0x300;
    return block.template entry<kIq2SCodebook>(element<8>(block, kIndicesAt + 4 * slice, index) | top_bits) |
           minus_signs(block, block.word(kSignsAt + 4 * slice), index);
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return element<8>(block, kMultipliersAt, slice); }
};

}  // namespace hostmoe::kernels
