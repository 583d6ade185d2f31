// Each 4 columns are a pattern of eight magnitudes, with signs of their own. Every block starts with an fp16 scale.
#pragma once

#include "kernels/formats/codebook.hpp"

namespace hostmoe::kernels {

// From the patterns of a slice's two halves.
template <class Word>
HOSTMOE_INLINE Several<Word, 4> iq3_ranks(const Several<Word, 4>& low, const Several<Word, 4>& high) {
  return {low.at[0] | low.at[1] << 4, low.at[2] | low.at[3] << 4, high.at[0] | high.at[1] << 4,
          high.at[2] | high.at[3] << 4};
}

// 64 indices; then a word for each slice, with 7 signs for each 8 columns and a 4-bit multiplier.
struct Iq3XxsFormat : CodebookBase<Iq3XxsFormat, Iq3XxsWideFormat> {
  static constexpr Format kId = Format::iq3_xxs;
  static constexpr const char* kName = "iq3_xxs";
  static constexpr int kBlockBytes = 98;
  static constexpr Field kFields[] = {{2, 1}, {4, 24}};

  static constexpr int kIndicesAt = 2;
  static constexpr int kSignsAt = 66;

  HOSTMOE_INLINE static auto octets(auto block, int slice, IndicesInBlock /*indices*/) {
    const auto low = block.template entries_of_bytes<kIq3XxsCodebook>(kIndicesAt + 8 * slice);
    const auto high = block.template entries_of_bytes<kIq3XxsCodebook>(kIndicesAt + 8 * slice + 4);
    return with_signs(block, iq3_ranks(low, high), even_sign_bytes(block, block.word(kSignsAt + 4 * slice)));
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return block.word(kSignsAt + 4 * slice) >> 28; }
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

  HOSTMOE_INLINE static auto indices(auto block, int slice) {
    const int at = kIndicesAt + 8 * slice;
    const auto low = join_indices<1, 1>(block, block.word(at), element<4>(block, kNinthBitsAt, 2 * slice));
    const auto high = join_indices<1, 1>(block, block.word(at + 4), element<4>(block, kNinthBitsAt, 2 * slice + 1));
    return Several<Several<decltype(block.word(0)), 2>, 2>{low, high};
  }

  HOSTMOE_INLINE static auto octets(auto block, int slice, const auto& indices) {
    const auto low = entries_of<kIq3SCodebook>(block, indices.at[0]);
    const auto high = entries_of<kIq3SCodebook>(block, indices.at[1]);
    return with_signs(block, iq3_ranks(low, high), block.word(kSignsAt + 4 * slice));
  }

  HOSTMOE_INLINE static auto multipliers(auto block, int slice) { return element<4>(block, kMultipliersAt, slice); }
};

}  // namespace hostmoe::kernels
