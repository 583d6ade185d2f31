#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

struct F32Format {
  static constexpr Format kId = Format::f32;
  static constexpr const char* kName = "f32";
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = 4 * kBlockColumns;
  static constexpr Field kFields[] = {{4, kBlockColumns}};
  static constexpr bool kShortChains = true;

  static void decode(const std::uint8_t* block, float* out) { __builtin_memcpy(out, block, kBlockBytes); }

  template <class Simd>
  HOSTMOE_INLINE static auto column(PackedRows<Simd> rows, int index) {
    return bits_as<typename Simd::F32>(rows.word(4 * index));
  }
};

}  // namespace hostmoe::kernels
