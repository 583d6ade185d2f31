#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Columns stay in pairs, so that one shift or one mask makes a vector of floats.
struct Bf16Format {
  static constexpr Format kId = Format::bf16;
  static constexpr const char* kName = "bf16";
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kBlockBytes = 2 * kBlockColumns;
  static constexpr Field kFields[] = {{4, kBlockColumns / 2}};
  static constexpr bool kExactInBf16 = true;

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) out[i] = bf16_to_float(load<std::uint16_t>(block + 2 * i));
  }

  template <class Simd>
  HOSTMOE_INLINE static auto column(PackedRows<Simd> rows, int index) {
    const auto pair = rows.word(index / 2 * 4);
    return bits_as<typename Simd::F32>(index % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto bf16_pair(PackedRows<Simd> rows, int pair) {
    return rows.word(4 * pair);
  }
};

}  // namespace hostmoe::kernels
