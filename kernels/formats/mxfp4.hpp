#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// A power-of-two scale (E8M0), then 16 bytes: byte j holds the E2M1 values of columns j (low nibble) and j + 16.
// Doubled, those values are the integers that the kernels multiply; the scale is halved to match.
struct Mxfp4Format {
  static constexpr Format kId = Format::mxfp4;
  static constexpr const char* kName = "mxfp4";
  static constexpr int kBlockColumns = 32;
  static constexpr int kBlockBytes = 17;
  static constexpr Field kFields[] = {{1, 1}, {4, 4}};
  static constexpr Coding kCoding = {.max_code = 24, .zero_point = 12};

  static constexpr int kCodesAt = 1;
  static constexpr Recoding kRecoding = Recoding::nibbles_by_16;

  // Twice 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives, plus the zero point.
  static constexpr std::uint8_t kCodeOfNibble[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static void decode(const std::uint8_t* block, float* out) {
    const float half_scale = __builtin_ldexpf(1.0F, block[0] - 128);
    for (int i = 0; i < kBlockColumns; ++i) {
      const int nibble = block[kCodesAt + i % 16] >> i / 16 * 4 & 15;
      out[i] = half_scale * static_cast<float>(kCodeOfNibble[nibble] - kCoding.zero_point);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return Simd::look_up(kCodeOfNibble, split_nibbles(rows, kCodesAt, step));
  }

  // The two smallest scales are subnormal, below 6e-39. They count as zero here: on many CPUs a subnormal operand costs
  // a hundred cycles, and quantizers give exactly these scales to blocks of zeros.
  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Mxfp4Format, Simd>& out) {
    const auto exponent = rows.byte(0) - 1;
    out.unit = bits_as<typename Simd::F32>((exponent > 0 ? exponent : 0) << 23);
  }
};

}  // namespace hostmoe::kernels
