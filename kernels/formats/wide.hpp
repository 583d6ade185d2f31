#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

struct CodeTable {
  constexpr CodeTable(const int (&values)[16], int zero_point) {
    for (int i = 0; i < 16; ++i) codes[i] = static_cast<std::uint8_t>(values[i] + zero_point);
  }

  std::uint8_t codes[16] = {};
};

// What the codebook formats expand to, without loss: a word for each 8 columns, whose byte j indexes the Levels for
// columns j (low nibble) and j + 4; a byte for each slice, whose nibbles m give its halves the multipliers 2m + 1; then
// an fp16 scale.
template <class Levels>
struct WideFormat {
  static constexpr const char* kName = Levels::kName;
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 138;
  static constexpr int kRowMultiple = kBlockColumns;
  static constexpr Field kFields[2] = {{4, 34}, {2, 1}};
  static constexpr Coding kCoding = Levels::kCoding;

  static constexpr int kMultipliersAt = 128;
  static constexpr int kScaleAt = 136;

  static constexpr CodeTable kTable{Levels::kValues, kCoding.zero_point};

  static void decode(const std::uint8_t* block, float* out) {
    const float unit = f16_to_float(load<std::uint16_t>(block + kScaleAt)) * Levels::kUnit;
    for (int column = 0; column < kBlockColumns; ++column) {
      const int half = column / 16 % kCoding.multipliers;
      const int multiplier = 2 * (block[kMultipliersAt + column / kSliceColumns] >> 4 * half & 15) + 1;
      const int index = block[column / 8 * 4 + column % 4] >> column % 8 / 4 * 4 & 15;
      out[column] = unit * static_cast<float>(multiplier) * static_cast<float>(Levels::kValues[index]);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int run, int /*slice*/, int step) {
    return Simd::look_up(kTable.codes, rows.word(16 * run + step / 2 * 4) >> step % 2 * 4 & 0x0F0F0F0F);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<WideFormat, Simd>& out) {
    out.unit = rows.f16(kScaleAt) * Levels::kUnit;
    HOSTMOE_UNROLL
    for (int index = 0; index < 8 * kCoding.multipliers; ++index) {
      const int slice = index / kCoding.multipliers;
      const int half = index % kCoding.multipliers;
      const auto nibbles = rows.word(kMultipliersAt + slice / 4 * 4) >> 4 * half & 0x0F0F0F0F;
      out.multipliers[slice][half] = Simd::spread_byte(nibbles << 1 | 0x01010101, slice % 4);
    }
  }
};

// An index is a value's rank in the codebook, plus 8 for a minus sign. In IQ1 that sign is the one of an added eighth.

struct Iq1Levels {
  static constexpr const char* kName = "iq1_wide";
  static constexpr int kValues[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
  static constexpr float kUnit = 0.125F;
  static constexpr Coding kCoding = {.max_code = 18, .zero_point = 9, .multipliers = 2};
};

struct Iq2Levels {
  static constexpr const char* kName = "iq2_wide";
  static constexpr int kValues[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
  static constexpr float kUnit = 0.125F;
  static constexpr Coding kCoding = {.signed_bytes = true, .multipliers = 2};
};

struct Iq3XxsLevels {
  static constexpr const char* kName = "iq3_xxs_wide";
  static constexpr int kValues[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
  static constexpr float kUnit = 0.25F;
  static constexpr Coding kCoding = {.signed_bytes = true, .multipliers = 1};
};

struct Iq3SLevels {
  static constexpr const char* kName = "iq3_s_wide";
  static constexpr int kValues[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
  static constexpr float kUnit = 1;
  static constexpr Coding kCoding = {.max_code = 30, .zero_point = 15, .multipliers = 1};
};

using Iq1WideFormat = WideFormat<Iq1Levels>;
using Iq2WideFormat = WideFormat<Iq2Levels>;
using Iq3XxsWideFormat = WideFormat<Iq3XxsLevels>;
using Iq3SWideFormat = WideFormat<Iq3SLevels>;

}  // namespace hostmoe::kernels
