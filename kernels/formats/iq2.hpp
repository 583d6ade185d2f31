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

  HOSTMOE_INLINE static auto octets(auto block, int slice, IndicesInBlock /*indices*/) {
    return with_signs(block, block.template entries_of_bytes<kIq2XxsCodebook>(kIndicesAt + 8 * slice),
                      even_sign_bytes(block, block.word(kSignsAt + 8 * slice)));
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

  HOSTMOE_INLINE static auto two_octets(auto block, int slice, int half) {
    return block.word(kIndicesAt + 8 * slice + 4 * half);
  }

  HOSTMOE_INLINE static auto indices(auto block, int slice) {
    return nine_bit_indices(block, two_octets(block, slice, 0), two_octets(block, slice, 1));
  }

  HOSTMOE_INLINE static auto octets(auto block, int slice, const auto& indices) {
    // Both the entries and the signs come in the order 0, 2, 1, 3.
    const auto signs =
        (two_octets(block, slice, 0) >> 9 & 0x007F007F) | (two_octets(block, slice, 1) >> 1 & 0x7F007F00);
    const auto found = with_signs(block, entries_of<kIq2XsCodebook>(block, indices), with_parity(block, signs));
    return decltype(found){found.at[0], found.at[2], found.at[1], found.at[3]};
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

  HOSTMOE_INLINE static auto indices(auto block, int slice) {
    return join_indices<2, 2>(block, block.word(kIndicesAt + 4 * slice), element<8>(block, kTopBitsAt, slice));
  }

  HOSTMOE_INLINE static auto octets(auto block, int slice, const auto& indices) {
    return with_signs(block, entries_of<kIq2SCodebook>(block, indices), block.word(kSignsAt + 4 * slice));
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return element<8>(block, kMultipliersAt, slice); }
};

}  // namespace hostmoe::kernels
