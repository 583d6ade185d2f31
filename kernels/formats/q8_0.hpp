#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// An fp16 scale, then 32 signed bytes.
struct Q80Format {
  static constexpr Format kId = Format::q8_0;
  static constexpr const char* kName = "q8_0";
  static constexpr int kBlockColumns = 32;
  static constexpr int kBlockBytes = 34;
  static constexpr Field kFields[] = {{2, 1}, {4, 8}};
  static constexpr Coding kCoding = {.signed_bytes = true};

  static constexpr int kCodesAt = 2;

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block));
    for (int i = 0; i < kBlockColumns; ++i)
      out[i] = scale * static_cast<float>(load<std::int8_t>(block + kCodesAt + i));
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return rows.word(kCodesAt + 4 * step);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Q80Format, Simd>& out) {
    out.unit = rows.f16(0);
  }
};

}  // namespace hostmoe::kernels
