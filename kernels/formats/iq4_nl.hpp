#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// An fp16 scale, then 16 bytes: byte j holds indices into a table of levels, for columns j (low nibble) and j + 16.
struct Iq4NlFormat {
  static constexpr Format kId = Format::iq4_nl;
  static constexpr const char* kName = "iq4_nl";
  static constexpr int kBlockColumns = 32;
  static constexpr int kBlockBytes = 18;
  static constexpr Field kFields[] = {{2, 1}, {4, 4}};
  static constexpr Coding kCoding = {.signed_bytes = true};

  static constexpr int kCodesAt = 2;

  // ggml's levels, in two's complement.
  static constexpr std::uint8_t kLevels[16] = {
      256 - 127, 256 - 104, 256 - 83, 256 - 65, 256 - 49, 256 - 35, 256 - 22, 256 - 10, 1, 13, 25, 38, 53, 69, 89, 113};

  static void decode_slice(float scale, const std::uint8_t* indices, float* out) {
    for (int i = 0; i < kSliceColumns; ++i) {
      out[i] = scale * static_cast<float>(static_cast<std::int8_t>(kLevels[indices[i % 16] >> i / 16 * 4 & 15]));
    }
  }

  static void decode(const std::uint8_t* block, float* out) {
    decode_slice(f16_to_float(load<std::uint16_t>(block)), block + kCodesAt, out);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return Simd::look_up(kLevels, split_nibbles(rows, kCodesAt, step));
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Iq4NlFormat, Simd>& out) {
    out.unit = rows.f16(0);
  }
};

}  // namespace hostmoe::kernels
