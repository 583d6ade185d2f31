#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Signed bytes. Their scales, one for each row or matrix, are applied to the products.
struct Int8Format {
  static constexpr Format kId = Format::int8;
  static constexpr const char* kName = "int8";
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = kBlockColumns;
  static constexpr Field kFields[] = {{4, 8}};
  static constexpr Coding kCoding = {.signed_bytes = true};

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) out[i] = load<std::int8_t>(block + i);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return rows.word(4 * step);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> /*rows*/, BlockScales<Int8Format, Simd>& out) {
    out.unit = typename Simd::F32{} + 1.0F;
  }
};

// For 32 columns, a float scale, a signed zero point and signed codes: it holds any 8-bit integers in groups.
struct Int8AnyFormat {
  static constexpr const char* kName = "int8_any";
  static constexpr int kZeroPointAt = 4;
  static constexpr int kCodesAt = 5;
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = kCodesAt + kBlockColumns;
  static constexpr Field kFields[] = {{4, 1}, {1, 1}, {4, 8}};
  static constexpr Coding kCoding = {.signed_bytes = true, .has_minimum = true, .minimum_is_zero_point = true};

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) {
      const int code = load<std::int8_t>(block + kCodesAt + i) - load<std::int8_t>(block + kZeroPointAt);
      out[i] = load<float>(block) * static_cast<float>(code);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return rows.word(kCodesAt + 4 * step);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Int8AnyFormat, Simd>& out) {
    out.unit = out.minimum_unit = bits_as<typename Simd::F32>(rows.word(0));
    out.minimums[0][0] = to_float<Simd>((rows.byte(kZeroPointAt) ^ 0x80) - 0x80);
  }
};

}  // namespace hostmoe::kernels
