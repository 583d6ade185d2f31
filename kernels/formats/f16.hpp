#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

struct F16Format {
  static constexpr Format kId = Format::f16;
  static constexpr const char* kName = "f16";
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = 2 * kBlockColumns;
  static constexpr Field kFields[] = {{2, kBlockColumns}};
  static constexpr bool kShortChains = true;

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) out[i] = f16_to_float(load<std::uint16_t>(block + 2 * i));
  }

  template <class Simd>
  HOSTMOE_INLINE static auto column(PackedRows<Simd> rows, int index) {
    return rows.f16(2 * index);
  }
};

}  // namespace hostmoe::kernels
