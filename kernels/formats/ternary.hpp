// 256 codes for -1, 0 and 1, and then an fp16 scale.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Two bits for each, with four slices to each 32 bytes.
struct Tq20Format {
  static constexpr Format kId = Format::tq2_0;
  static constexpr const char* kName = "tq2_0";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 66;
  static constexpr Field kFields[] = {{4, 16}, {2, 1}};
  static constexpr Coding kCoding = {.max_code = 3, .zero_point = 1, .braid_slices = 4};

  static constexpr int kScaleAt = 64;

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block + kScaleAt));
    for (int i = 0; i < kBlockColumns; ++i)
      out[i] = scale * static_cast<float>((block[i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3) - kCoding.zero_point);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    return rows.word(32 * braid + 4 * step) >> 2 * slice & 0x03030303;
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Tq20Format, Simd>& out) {
    out.unit = rows.f16(kScaleAt);
  }
};

// A byte is a fraction whose first five digits in base 3 are codes. The bytes come in sets of 32, 16 and 4, and a set's
// columns go through all of its first digits, then its second, and so on. The last set uses only four digits.
struct Tq10Format {
  static constexpr Format kId = Format::tq1_0;
  static constexpr const char* kName = "tq1_0";
  static constexpr int kBlockColumns = 256;
  static constexpr int kBlockBytes = 54;
  static constexpr Field kFields[] = {{4, 13}, {2, 1}};
  static constexpr Coding kCoding = {.max_code = 2, .zero_point = 1, .braid_slices = 8};

  static constexpr int kScaleAt = 52;

  struct Digit {
    int byte;
    std::uint16_t power;  // Multiplying by it makes this digit the first.
  };

  HOSTMOE_INLINE static Digit digit_of(int column) {
    constexpr std::uint16_t kPowers[] = {1, 3, 9, 27, 81};
    if (column < 160) return {column % 32, kPowers[column / 32]};
    if (column < 240) return {32 + column % 16, kPowers[(column - 160) / 16]};
    return {48 + column % 4, kPowers[(column - 240) / 4]};
  }

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block + kScaleAt));
    for (int i = 0; i < kBlockColumns; ++i) {
      const Digit digit = digit_of(i);
      out[i] = scale * static_cast<float>(((block[digit.byte] * digit.power & 0xFF) * 3 >> 8) - kCoding.zero_point);
    }
  }

  // The first digit is how many of the two thirds a byte has reached. CPUs compare only signed bytes, and an odd factor
  // keeps the offset of 128 that this takes.
  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int slice, int step) {
    using U32 = typename Simd::U32;
    using Bytes = Vector<std::uint8_t, sizeof(U32)>;
    const Digit digit = digit_of(kSliceColumns * slice + kStepColumns * step);
    const auto pairs = bits_as<typename Simd::Pairs>(rows.word(digit.byte) ^ 0x80808080);
    const auto bytes = bits_as<Bytes>(pairs);
    // Nor do they multiply bytes, so for the larger powers the even and the odd ones go through 16 bits apart.
    const Bytes product = digit.power == 1   ? bytes
                          : digit.power == 3 ? bytes + bytes + bytes
                          : digit.power == 9
                              ? bytes + (bytes << 3)
                              : bits_as<Bytes>((pairs * digit.power & 0xFF) | (pairs & 0xFF00) * digit.power);
    const auto fraction = bits_as<Vector<std::int8_t, sizeof(U32)>>(product);
    return bits_as<U32>(-(fraction > 85 - 128) - (fraction > 170 - 128));
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Tq10Format, Simd>& out) {
    out.unit = rows.f16(kScaleAt);
  }
};

}  // namespace hostmoe::kernels
