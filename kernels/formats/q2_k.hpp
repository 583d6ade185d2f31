#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// A byte for each 16 columns, with a multiplier below and a minimum above; 2-bit codes, four slices to each 32 bytes;
// then two fp16 units.
struct Q2KFormat {
  static constexpr Format kId = Format::q2_k;
  static constexpr const char* kName = "q2_k";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 84;
  static constexpr Field kFields[] = {{4, 20}, {2, 2}};
  static constexpr Coding kCoding = {.max_code = 3, .braid_slices = 4, .multipliers = 2, .has_minimum = true};

  static constexpr int kCodesAt = 16;
  static constexpr int kScaleUnitAt = 80;
  static constexpr int kMinimumUnitAt = 82;

  static void decode(const std::uint8_t* block, float* out) {
    const float scale_unit = f16_to_float(load<std::uint16_t>(block + kScaleUnitAt));
    const float minimum_unit = f16_to_float(load<std::uint16_t>(block + kMinimumUnitAt));
    for (int column = 0; column < kBlockColumns; ++column) {
      const int both = block[column / 16];
      const int code = block[kCodesAt + column / 128 * 32 + column % 32] >> column % 128 / 32 * 2 & 3;
      out[column] = scale_unit * static_cast<float>(both & 15) * static_cast<float>(code) -
                    minimum_unit * static_cast<float>(both >> 4);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    return rows.word(kCodesAt + 32 * braid + 4 * step) >> 2 * slice & 0x03030303;
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Q2KFormat, Simd>& out) {
    out.unit = rows.f16(kScaleUnitAt);
    out.minimum_unit = rows.f16(kMinimumUnitAt);
    HOSTMOE_UNROLL
    for (int index = 0; index < 16; ++index) {
      const auto both = rows.word(index / 4 * 4);
      out.multipliers[index / 2][index % 2] = Simd::spread_byte(both & 0x0F0F0F0F, index % 4);
      out.minimums[index / 2][index % 2] = to_float<Simd>(Simd::lone_byte(both >> 4 & 0x0F0F0F0F, index % 4));
    }
  }
};

}  // namespace hostmoe::kernels
