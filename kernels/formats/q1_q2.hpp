// An fp16 scale, and then codes of one or two bits in the order of their columns.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class F, int Bits>
struct FewBitsBase {
  static constexpr int kCodesAt = 2;
  static constexpr int kBlockColumns = 128 / Bits;
  static constexpr int kBlockBytes = kCodesAt + 16;
  static constexpr Field kFields[2] = {{2, 1}, {4, 4}};

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<F, Simd>& out) {
    out.unit = rows.f16(0);
  }
};

// A bit says whether the weight is the scale or its negative. Doubled, it is a code with the zero point 1.
struct Q10Format : FewBitsBase<Q10Format, 1> {
  static constexpr Format kId = Format::q1_0;
  static constexpr const char* kName = "q1_0";
  static constexpr Coding kCoding = {.max_code = 2, .zero_point = 1, .column_stride = 8};

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block));
    for (int i = 0; i < kBlockColumns; ++i) out[i] = (block[kCodesAt + i / 8] >> i % 8 & 1) != 0 ? scale : -scale;
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    const auto word = rows.word(kCodesAt + 4 * braid);
    return (step == 0 ? word << 1 : word >> (step - 1)) & 0x02020202;
  }
};

struct Q20Format : FewBitsBase<Q20Format, 2> {
  static constexpr Format kId = Format::q2_0;
  static constexpr const char* kName = "q2_0";
  static constexpr Coding kCoding = {.max_code = 3, .zero_point = 1, .column_stride = 4};

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block));
    for (int i = 0; i < kBlockColumns; ++i)
      out[i] = scale * static_cast<float>((block[kCodesAt + i / 4] >> i % 4 * 2 & 3) - kCoding.zero_point);
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    return rows.word(kCodesAt + 8 * braid + step / 4 * 4) >> step % 4 * 2 & 0x03030303;
  }
};

}  // namespace hostmoe::kernels
