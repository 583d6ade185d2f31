// scale * (code - zero point), as compressed-tensors and GPTQ have it. A block is its scale and zero point, and then 16
// bytes for each slice: byte j holds columns j (low nibble) and j + 16. Three forms keep the usual checkpoints at their
// own size, and round no scale.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class F, int Columns, int CodesAt>
struct Int4Base {
  static constexpr int kCodesAt = CodesAt;
  static constexpr Recoding kRecoding = Recoding::nibbles_by_16;
  static constexpr int kBlockColumns = Columns;
  static constexpr int kBlockBytes = kCodesAt + Columns / 2;

  static void decode_with(float scale, int zero_point, const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) {
      const int code = block[kCodesAt + i / kSliceColumns * 16 + i % 16] >> i % kSliceColumns / 16 * 4 & 15;
      out[i] = scale * static_cast<float>(code - zero_point);
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int /*slice*/, int step) {
    return split_nibbles(rows, kCodesAt + 16 * braid, step);
  }

  template <class Simd>
  HOSTMOE_INLINE static void set(typename Simd::F32 scale, typename Simd::I32 zero_point, BlockScales<F, Simd>& out) {
    out.unit = out.minimum_unit = scale;
    HOSTMOE_UNROLL
    for (auto& minimum : out.minimums) minimum[0] = to_float<Simd>(zero_point);
  }
};

// A bf16 scale for 32 columns, and the zero point 8: Kimi-K2's.
struct Int4Format : Int4Base<Int4Format, 32, 2> {
  static constexpr Format kId = Format::int4;
  static constexpr const char* kName = "int4";
  static constexpr Field kFields[] = {{2, 1}, {4, 4}};
  static constexpr Coding kCoding = {.max_code = 15, .zero_point = 8};

  static void decode(const std::uint8_t* block, float* out) {
    decode_with(bf16_to_float(load<std::uint16_t>(block)), kCoding.zero_point, block, out);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Int4Format, Simd>& out) {
    out.unit = rows.bf16(0);
  }
};

// The start of a block: a 16-bit scale, and a byte that has the zero point and tells which type the scale has.
struct TypedScale {
  static constexpr int kZeroPointAt = 2;
  static constexpr int kScaleIsBf16 = 0x10;

  static float scale_of(const std::uint8_t* block) {
    const auto bits = load<std::uint16_t>(block);
    return (block[kZeroPointAt] & kScaleIsBf16) != 0 ? bf16_to_float(bits) : f16_to_float(bits);
  }

  template <class Simd>
  HOSTMOE_INLINE static typename Simd::F32 scales_of(PackedRows<Simd> rows) {
    return (rows.byte(kZeroPointAt) & kScaleIsBf16) != 0 ? rows.bf16(0) : rows.f16(0);
  }
};

// A TypedScale for 128 columns.
struct Int4By128Format : Int4Base<Int4By128Format, 128, 3>, TypedScale {
  static constexpr const char* kName = "int4_by_128";
  static constexpr Field kFields[] = {{2, 1}, {1, 1}, {4, 16}};
  static constexpr Coding kCoding = {.max_code = 15, .has_minimum = true, .minimum_is_zero_point = true};

  static void decode(const std::uint8_t* block, float* out) {
    decode_with(scale_of(block), block[kZeroPointAt] & 15, block, out);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Int4By128Format, Simd>& out) {
    set<Simd>(scales_of(rows), rows.byte(kZeroPointAt) & 15, out);
  }
};

// For 32 columns, a float scale and a zero point: it holds any other.
struct Int4AnyFormat : Int4Base<Int4AnyFormat, 32, 5> {
  static constexpr const char* kName = "int4_any";
  static constexpr Field kFields[] = {{4, 1}, {1, 1}, {4, 4}};
  static constexpr Coding kCoding = Int4By128Format::kCoding;

  static constexpr int kZeroPointAt = 4;

  static void decode(const std::uint8_t* block, float* out) {
    decode_with(load<float>(block), block[kZeroPointAt] & 15, block, out);
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<Int4AnyFormat, Simd>& out) {
    set<Simd>(bits_as<typename Simd::F32>(rows.word(0)), rows.byte(kZeroPointAt) & 15, out);
  }
};

}  // namespace hostmoe::kernels
