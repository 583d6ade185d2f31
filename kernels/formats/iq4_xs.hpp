#pragma once

#include "kernels/formats/iq4_nl.hpp"

namespace hostmoe::kernels {

// An fp16 scale; the top 2 bits and then the low 4 bits of eight multipliers, plus 32; then eight slices as in IQ4_NL.
struct Iq4XsFormat {
  static constexpr Format kId = Format::iq4_xs;
  static constexpr const char* kName = "iq4_xs";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 136;
  static constexpr Field kFields[] = {{2, 1}, {1, 2}, {4, 33}};
  static constexpr Coding kCoding = {.signed_bytes = true, .multipliers = 1};

  static constexpr int kTopBitsAt = 2;
  static constexpr int kNibblesAt = 4;
  static constexpr int kCodesAt = 8;

  static void decode(const std::uint8_t* block, float* out) {
    for (int slice = 0; slice < 8; ++slice) {
      const int multiplier = (block[kNibblesAt + slice / 2] >> slice % 2 * 4 & 15) |
                             (block[kTopBitsAt + slice / 4] >> slice % 4 * 2 & 3) << 4;
      const float scale = f16_to_float(load<std::uint16_t>(block)) * static_cast<float>(multiplier - 32);
      Iq4NlFormat::decode_slice(scale, block + kCodesAt + 16 * slice, out + slice * kSliceColumns);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    return Simd::look_up(Iq4NlFormat::kLevels, split_nibbles(rows, kCodesAt + 16 * braid, step));
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Iq4XsFormat, Simd>& out) {
    // A word holds the multipliers of the four even slices, and another those of the odd ones.
    const auto halves = bits_as<typename Simd::U32>(rows.byte(kTopBitsAt) | rows.byte(kTopBitsAt + 1) << 16);
    const auto top_bits = halves << 4 | halves << 8;
    out.unit = rows.f16(0);
    HOSTMOE_UNROLL
    for (int slice = 0; slice < 8; ++slice) {
      const int odd = slice % 2;
      const auto four = (rows.word(kNibblesAt) >> 4 * odd & 0x0F0F0F0F) | (top_bits >> 2 * odd & 0x30303030);
      out.multipliers[slice][0] = Simd::spread_byte(four, slice / 2) - 32;
    }
  }
};

}  // namespace hostmoe::kernels
