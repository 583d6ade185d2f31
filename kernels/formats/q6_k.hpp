#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// The low 4 bits of 256 codes, their high 2 bits, a signed byte multiplier for each 16 columns, then an fp16 scale.
struct Q6KFormat {
  static constexpr Format kId = Format::q6_k;
  static constexpr const char* kName = "q6_k";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 210;
  static constexpr Field kFields[] = {{4, 52}, {2, 1}};
  static constexpr Coding kCoding = {.max_code = 63, .zero_point = 32, .braid_slices = 4, .multipliers = 2};

  static constexpr int kMultipliersAt = 192;
  static constexpr int kScaleAt = 208;

  // A braid has 64 bytes of low bits and 32 bytes of high bits.
  HOSTMOE_INLINE static int low_at(int braid, int slice) { return 64 * braid + slice % 2 * 32; }
  HOSTMOE_INLINE static int low_shift(int slice) { return slice / 2 * 4; }
  HOSTMOE_INLINE static int high_at(int braid) { return 128 + 32 * braid; }
  HOSTMOE_INLINE static int high_shift(int slice) { return 2 * slice; }

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block + kScaleAt));
    for (int column = 0; column < kBlockColumns; ++column) {
      const int braid = column / 128;
      const int slice = column % 128 / kSliceColumns;
      const int low = block[low_at(braid, slice) + column % kSliceColumns] >> low_shift(slice) & 15;
      const int high = block[high_at(braid) + column % kSliceColumns] >> high_shift(slice) & 3;
      const auto multiplier = static_cast<float>(load<std::int8_t>(block + kMultipliersAt + column / 16));
      out[column] = scale * multiplier * static_cast<float>((high << 4 | low) - kCoding.zero_point);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    const auto low = rows.word(low_at(braid, slice) + 4 * step) >> low_shift(slice);
    const auto high = rows.word(high_at(braid) + 4 * step);
    return (low & 0x0F0F0F0F) | (moved(high, high_shift(slice), 4) & 0x30303030);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Q6KFormat, Simd>& out) {
    out.unit = rows.f16(kScaleAt);
    HOSTMOE_UNROLL
    for (int index = 0; index < 16; ++index) {
      const auto biased = rows.word(kMultipliersAt + index / 4 * 4) ^ 0x80808080;
      out.multipliers[index / 2][index % 2] = Simd::spread_byte(biased, index % 4) - 128;
    }
  }
};

}  // namespace hostmoe::kernels
