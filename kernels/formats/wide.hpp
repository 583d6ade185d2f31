// What the codebook formats expand to, without loss: the codes of 8 slices; a byte for each slice, whose nibbles m give
// its halves the multipliers 2m + 1; then an fp16 scale. A wide form adds fold(octets), which turns a slice's four
// octets into its kSliceWords words.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class F, int CodeBytes>
struct WideBase {
  static constexpr int kBlockColumns = 256;
  static constexpr int kMultipliersAt = CodeBytes;
  static constexpr int kScaleAt = kMultipliersAt + 8;
  static constexpr int kBlockBytes = kScaleAt + 2;
  static constexpr Field kFields[2] = {{4, kScaleAt / 4}, {2, 1}};

  static void decode(const std::uint8_t* block, float* out) {
    const float unit = f16_to_float(load<std::uint16_t>(block + kScaleAt)) * F::kUnit;
    for (int column = 0; column < kBlockColumns; ++column) {
      const int half = column / 16 % F::kCoding.multipliers;
      const int multiplier = 2 * (block[kMultipliersAt + column / kSliceColumns] >> 4 * half & 15) + 1;
      out[column] = unit * static_cast<float>(multiplier) * static_cast<float>(F::value(block, column));
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<F, Simd>& out) {
    out.unit = rows.f16(kScaleAt) * F::kUnit;
    HOSTMOE_UNROLL
    for (int index = 0; index < 8 * F::kCoding.multipliers; ++index) {
      const int slice = index / F::kCoding.multipliers;
      const int half = index % F::kCoding.multipliers;
      const auto nibbles = rows.word(kMultipliersAt + slice / 4 * 4) >> 4 * half & 0x0F0F0F0F;
      out.multipliers[slice][half] = Simd::spread_byte(nibbles << 1 | 0x01010101, slice % 4);
    }
  }
};

struct CodeTable {
  constexpr CodeTable(const int (&values)[16], int zero_point) {
    for (int i = 0; i < 16; ++i) codes[i] = static_cast<std::uint8_t>(values[i] + zero_point);
  }

  std::uint8_t codes[16] = {};
};

// In IQ2 and IQ3 an octet is a word whose byte j has the indices of columns j (low nibble) and j + 4. An index is a
// magnitude's rank, plus 8 for a minus sign.
template <class Levels>
struct Iq3WideFormat : WideBase<Iq3WideFormat<Levels>, 128> {
  static constexpr const char* kName = Levels::kName;
  static constexpr float kUnit = Levels::kUnit;
  static constexpr Coding kCoding = {
      .max_code = 2 * Levels::kValues[7], .zero_point = Levels::kValues[7], .multipliers = 1};
  static constexpr int kSliceWords = 4;
  static constexpr CodeTable kTable{Levels::kValues, kCoding.zero_point};

  HOSTMOE_INLINE static auto fold(const auto& octets) { return octets; }

  static int value(const std::uint8_t* block, int column) {
    return Levels::kValues[block[column / 8 * 4 + column % 4] >> column % 8 / 4 * 4 & 15];
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    return Simd::look_up(kTable.codes, rows.word(16 * braid + step / 2 * 4) >> step % 2 * 4 & 0x0F0F0F0F);
  }
};

struct Iq3XxsLevels {
  static constexpr const char* kName = "iq3_xxs_wide";
  static constexpr int kValues[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
  static constexpr float kUnit = 0.25F;
};

struct Iq3SLevels {
  static constexpr const char* kName = "iq3_s_wide";
  static constexpr int kValues[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
  static constexpr float kUnit = 1;
};

using Iq3XxsWideFormat = Iq3WideFormat<Iq3XxsLevels>;
using Iq3SWideFormat = Iq3WideFormat<Iq3SLevels>;

// Three ranks leave bit 2 of each index free. The fourth octet lies there, a bit in each of the other three.
struct Iq2WideFormat : WideBase<Iq2WideFormat, 96> {
  static constexpr const char* kName = "iq2_wide";
  static constexpr float kUnit = 0.125F;
  static constexpr Coding kCoding = {.max_code = 86, .zero_point = 43, .multipliers = 2};
  static constexpr int kSliceWords = 3;
  static constexpr int kValues[16] = {8, 25, 43, 0, 8, 25, 43, 0, -8, -25, -43, 0, -8, -25, -43, 0};
  static constexpr CodeTable kTable{kValues, kCoding.zero_point};

  template <class Word>
  HOSTMOE_INLINE static Several<Word, 3> fold(const Several<Word, 4>& octets) {
    const Word last = octets.at[3];
    return {octets.at[0] | (last << 2 & 0x44444444), octets.at[1] | (last << 1 & 0x44444444),
            octets.at[2] | (last >> 1 & 0x44444444)};
  }

  HOSTMOE_INLINE static auto octet(auto block, int slice, int index) {
    const int at = 4 * kSliceWords * slice;
    if (index < 3) return block.word(at + 4 * index);
    return (block.word(at) >> 2 & 0x11111111) | (block.word(at + 4) >> 1 & 0x22222222) |
           (block.word(at + 8) << 1 & 0x88888888);
  }

  static int value(const std::uint8_t* block, int column) {
    const std::uint32_t indices = octet(ScalarBlock{block}, column / kSliceColumns, column / 8 % 4);
    return kValues[indices >> (column % 4 * 8 + column % 8 / 4 * 4) & 15];
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    return Simd::look_up(kTable.codes, octet(rows, braid, step / 2) >> step % 2 * 4 & 0x0F0F0F0F);
  }
};

// In IQ1 an octet is the 2-bit ranks of 8 columns, in order. They stand for -8, 0 and 8, and all get 1 added or
// subtracted. A word behind the ranks says which: its low half has a bit for each even octet, and its high half for
// each odd one.
struct Iq1WideFormat : WideBase<Iq1WideFormat, 68> {
  static constexpr const char* kName = "iq1_wide";
  static constexpr float kUnit = 0.125F;
  static constexpr Coding kCoding = {.max_code = 18, .zero_point = 9, .multipliers = 2, .column_stride = 4};
  static constexpr int kSliceWords = 2;
  static constexpr int kShiftsAt = 64;

  template <class Word>
  HOSTMOE_INLINE static Several<Word, 2> fold(const Several<Word, 4>& octets) {
    return {octets.at[0] | octets.at[1] << 16, octets.at[2] | octets.at[3] << 16};
  }

  static int value(const std::uint8_t* block, int column) {
    const bool is_down = (load<std::uint16_t>(block + kShiftsAt + column / 8 % 2 * 2) >> column / 16 & 1) != 0;
    return 8 * (block[column / 4] >> column % 4 * 2 & 3) - (is_down ? 9 : 7);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    using U32 = typename Simd::U32;
    const U32 own_bits = rows.word(kShiftsAt) >> 2 * braid & 0x00010001U << step / 4;
    const U32 up = bits_as<U32>(bits_as<typename Simd::Pairs>(own_bits) == 0) & 0x02020202;
    return (moved(rows.word(8 * braid + step / 4 * 4), step % 4 * 2, 3) & 0x18181818) | up;
  }
};

}  // namespace hostmoe::kernels
