#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Q4_K and Q5_K: two fp16 units; a 6-bit scale and a 6-bit minimum for each of eight slices; in Q5_K the codes' fifth
// bits, a bit of each byte to a slice; then their low 4 bits. Each 32 bytes of those hold an even slice in their low
// nibbles and the next slice in their high ones.
template <Format Id, int Bits>
struct KBlockFormat {
  static constexpr Format kId = Id;
  static constexpr char kName[] = {'q', '0' + Bits, '_', 'k', '\0'};
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 16 + 32 * Bits;
  static constexpr Field kFields[2] = {{2, 2}, {4, kBlockBytes / 4 - 1}};
  static constexpr Coding kCoding = {
      .max_code = (1 << Bits) - 1, .braid_slices = 2, .multipliers = 1, .has_minimum = true};

  static constexpr int kScaleUnitAt = 0;
  static constexpr int kMinimumUnitAt = 2;
  static constexpr int kScalesAt = 4;    // slices 0-3 in 6 bits; above them the top 2 bits of slices 4-7
  static constexpr int kMinimumsAt = 8;  // likewise
  static constexpr int kNibblesAt = 12;  // the low 4 bits of slices 4-7: scale below, minimum above
  static constexpr int kFifthBitsAt = 16;
  static constexpr int kCodesAt = kBlockBytes - 128;

  static void decode(const std::uint8_t* block, float* out) {
    const auto six_bits = [block](int at, int nibble, int slice) {
      if (slice < 4) return static_cast<float>(block[at + slice] & 63);
      return static_cast<float>(block[at + slice - 4] >> 6 << 4 | (block[kNibblesAt + slice - 4] >> 4 * nibble & 15));
    };
    for (int slice = 0; slice < 8; ++slice) {
      const float scale = f16_to_float(load<std::uint16_t>(block + kScaleUnitAt)) * six_bits(kScalesAt, 0, slice);
      const float minimum = f16_to_float(load<std::uint16_t>(block + kMinimumUnitAt)) * six_bits(kMinimumsAt, 1, slice);
      for (int i = 0; i < kSliceColumns; ++i) {
        int code = block[kCodesAt + slice / 2 * 32 + i] >> slice % 2 * 4 & 15;
        if constexpr (Bits == 5) code |= (block[kFifthBitsAt + i] >> slice & 1) << 4;
        out[slice * kSliceColumns + i] = scale * static_cast<float>(code) - minimum;
      }
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    auto codes = rows.word(kCodesAt + 32 * braid + 4 * step) >> 4 * slice & 0x0F0F0F0F;
    if constexpr (Bits == 5) codes |= bit_of_bytes(rows.word(kFifthBitsAt + 4 * step), 2 * braid + slice, 4);
    return codes;
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<KBlockFormat, Simd>& out) {
    using U32 = typename Simd::U32;
    const U32 low_scales = rows.word(kScalesAt);
    const U32 low_minimums = rows.word(kMinimumsAt);
    const U32 nibbles = rows.word(kNibblesAt);
    const U32 scale_bytes[] = {low_scales & 0x3F3F3F3F, (low_scales >> 2 & 0x30303030) | (nibbles & 0x0F0F0F0F)};
    const U32 minimum_bytes[] = {low_minimums & 0x3F3F3F3F,
                                 (low_minimums >> 2 & 0x30303030) | (nibbles >> 4 & 0x0F0F0F0F)};
    out.unit = rows.f16(kScaleUnitAt);
    out.minimum_unit = rows.f16(kMinimumUnitAt);
    HOSTMOE_UNROLL
    for (int slice = 0; slice < 8; ++slice) {
      out.multipliers[slice][0] = Simd::spread_byte(scale_bytes[slice / 4], slice % 4);
      out.minimums[slice][0] = to_float<Simd>(Simd::lone_byte(minimum_bytes[slice / 4], slice % 4));
    }
  }
};

using Q4KFormat = KBlockFormat<Format::q4_k, 4>;
using Q5KFormat = KBlockFormat<Format::q5_k, 5>;

}  // namespace hostmoe::kernels
