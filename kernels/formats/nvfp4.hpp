#pragma once

#include "kernels/formats/mxfp4.hpp"

namespace hostmoe::kernels {

// An E4M3 scale for each 16 columns, without its sign and with 0 in place of NaN; then 8 bytes for each 16 columns, of
// which byte j holds the E2M1 values of columns j (low nibble) and j + 8. They are doubled as in MXFP4.
struct Nvfp4Format {
  static constexpr Format kId = Format::nvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kBlockColumns = 64;
  static constexpr int kBlockBytes = 36;
  static constexpr Field kFields[] = {{1, 4}, {4, 8}};
  static constexpr Coding kCoding = {.max_code = 24, .zero_point = 12, .multipliers = 2, .float_multipliers = true};

  static constexpr int kCodesAt = 4;
  static constexpr Recoding kRecoding = Recoding::nibbles_by_8;
  static constexpr int kNotANumber = 0x7F;

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) {
      const int bits = block[i / 16];
      const float half_scale = bits == kNotANumber ? 0 : f16_to_float((bits & 0x7F) << 7) * (kE4m3Factor / 2);
      const int nibble = block[kCodesAt + i / 16 * 8 + i % 8] >> i % 16 / 8 * 4 & 15;
      out[i] = half_scale * static_cast<float>(Mxfp4Format::kCodeOfNibble[nibble] - kCoding.zero_point);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    const auto word = rows.word(kCodesAt + 16 * braid + step / 4 * 8 + step % 2 * 4);
    return Simd::look_up(Mxfp4Format::kCodeOfNibble, word >> step % 4 / 2 * 4 & 0x0F0F0F0F);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Nvfp4Format, Simd>& out) {
    out.unit = typename Simd::F32{} + kE4m3Factor / 2;
    HOSTMOE_UNROLL
    for (int index = 0; index < 4; ++index) {
      const auto halves = Simd::small_e4m3_to_f16(rows.at(index, 1));  // twice as many as are used
      const auto magnitude = bits_as<typename Simd::I32>(Simd::load_f16(&halves)) & 0x7FFFFFFF;
      out.factors[index / 2][index % 2] = bits_as<typename Simd::F32>(rows.byte(index) == kNotANumber ? 0 : magnitude);
    }
  }
};

}  // namespace hostmoe::kernels
