#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// The high bits of 256 codes, a bit of each byte to a slice; their low 2 bits, four slices to each 32 bytes; a 6-bit
// multiplier for each 16 columns, plus 32; then an fp16 scale.
struct Q3KFormat {
  static constexpr Format kId = Format::q3_k;
  static constexpr const char* kName = "q3_k";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 110;
  static constexpr Field kFields[] = {{4, 27}, {2, 1}};
  static constexpr Coding kCoding = {.max_code = 7, .zero_point = 4, .braid_slices = 4, .multipliers = 2};

  static constexpr int kLowBitsAt = 32;
  static constexpr int kNibblesAt = 96;   // multipliers 0-7 below, 8-15 above
  static constexpr int kTopBitsAt = 104;  // byte j has those of multipliers j, j + 4, j + 8 and j + 12
  static constexpr int kScaleAt = 108;

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block + kScaleAt));
    for (int column = 0; column < kBlockColumns; ++column) {
      const int slice = column / kSliceColumns;
      const int half = column / 16;
      const int low = block[kLowBitsAt + slice / 4 * 32 + column % 32] >> slice % 4 * 2 & 3;
      const int high = block[column % 32] >> slice & 1;
      const int multiplier =
          (block[kNibblesAt + half % 8] >> half / 8 * 4 & 15) | (block[kTopBitsAt + half % 4] >> half / 4 * 2 & 3) << 4;
      out[column] =
          scale * static_cast<float>(multiplier - 32) * static_cast<float>((high << 2 | low) - kCoding.zero_point);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    const auto low = rows.word(kLowBitsAt + 32 * braid + 4 * step) >> 2 * slice & 0x03030303;
    return low | bit_of_bytes(rows.word(4 * step), 4 * braid + slice, 2);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Q3KFormat, Simd>& out) {
    out.unit = rows.f16(kScaleAt);
    HOSTMOE_UNROLL
    for (int index = 0; index < 16; ++index) {
      const int four = index / 4;
      const auto nibbles = rows.word(kNibblesAt + four % 2 * 4) >> four / 2 * 4 & 0x0F0F0F0F;
      const auto top_bits = (rows.word(kTopBitsAt) >> 2 * four & 0x03030303) << 4;
      out.multipliers[index / 2][index % 2] = Simd::spread_byte(nibbles | top_bits, index % 4) - 32;
    }
  }
};

}  // namespace hostmoe::kernels
