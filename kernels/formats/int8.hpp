#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Signed bytes. Their scales, one for each row or matrix, are applied to the products.
struct Int8Format {
  static constexpr Format kId = Format::int8;
  static constexpr const char* kName = "int8";
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = kBlockColumns;
  static constexpr int kRowMultiple = 1;
  static constexpr Field kFields[] = {{4, 8}};
  static constexpr Coding kCoding = {.signed_bytes = true};

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) out[i] = load<std::int8_t>(block + i);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*run*/, int /*slice*/, int step) {
    return rows.word(4 * step);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> /*rows*/, BlockScales<Int8Format, Simd>& out) {
    out.unit = typename Simd::F32{} + 1.0F;
  }
};

}  // namespace hostmoe::kernels
