// Each 4 columns are a pattern of eight magnitudes, with signs of their own. Every block starts with an fp16 scale.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

// 64 indices; then a word for each slice, with 7 signs for each 8 columns and a 4-bit multiplier.
struct Iq3XxsFormat : CodebookBase<Iq3XxsFormat, Iq3XxsWideFormat> {
  static constexpr Format kId = Format::iq3_xxs;
  static constexpr const char* kName = "iq3_xxs";
  static constexpr int kBlockBytes = 98;
  static constexpr Field kFields[] = {{2, 1}, {4, 24}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kSignsAt = 66;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    return pattern(block, slice, 2 * index) | pattern(block, slice, 2 * index + 1) << 4 |
           minus_signs(block, even_sign_bytes(block.word(kSignsAt + 4 * slice)), index);
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return block.word(kSignsAt + 4 * slice) >> 28; }

  HOSTMOE_INLINE static auto pattern(auto block, int slice, int step) {
    return block.template entry_at<kIq3XxsCodebook>(kIndicesAt + 8 * slice, step);
  }
};

// The low 8 bits of 64 indices; their ninth bits; 256 signs; then a 4-bit multiplier for each slice.
struct Iq3SFormat : CodebookBase<Iq3SFormat, Iq3SWideFormat> {
  static constexpr Format kId = Format::iq3_s;
  static constexpr const char* kName = "iq3_s";
  static constexpr int kBlockBytes = 110;
  static constexpr Field kFields[] = {{2, 1}, {4, 27}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kNinthBitsAt = 66;
  static constexpr int kSignsAt = 74;
  static constexpr int kMultipliersAt = 106;

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    return pattern(block, slice, 2 * index) | pattern(block, slice, 2 * index + 1) << 4 |
           minus_signs(block, block.word(kSignsAt + 4 * slice), index);
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return element<4>(block, kMultipliersAt, slice); }

  HOSTMOE_INLINE static auto pattern(auto block, int slice, int step) {
    const auto ninth_bit = element<8>(block, kNinthBitsAt, slice) << (8 - step) & 256;
    return block.template entry<kIq3SCodebook>(element<8>(block, kIndicesAt + 8 * slice, step) | ninth_bit);
  }
};

}  // namespace hostmoe::kernels
