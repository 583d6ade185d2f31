// scale * (code - zero point) for 64 columns: a TypedScale, and then their codes of two or three bits.
#pragma once

#include "kernels/formats/int4.hpp"

namespace hostmoe::kernels {

template <class F, int Bits>
struct NarrowIntBase : TypedScale {
  static constexpr int kCodesAt = 3;
  static constexpr int kSliceBytes = Bits * kSliceColumns / 8;
  static constexpr int kBlockColumns = 64;
  static constexpr int kBlockBytes = kCodesAt + 2 * kSliceBytes;
  static constexpr int kMaxCode = (1 << Bits) - 1;
  static constexpr Field kFields[3] = {{2, 1}, {1, 1}, {4, 2 * Bits}};

  static void decode(const std::uint8_t* block, float* out) {
    for (int i = 0; i < kBlockColumns; ++i) {
      const int code = F::code(block + kCodesAt + i / kSliceColumns * kSliceBytes, i % kSliceColumns);
      out[i] = scale_of(block) * static_cast<float>(code - (block[kZeroPointAt] & kMaxCode));
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<F, Simd>& out) {
    out.unit = out.minimum_unit = scales_of(rows);
    out.minimums[0][0] = out.minimums[1][0] = to_float<Simd>(rows.byte(kZeroPointAt) & kMaxCode);
  }
};

// The codes lie in the order of their columns, as checkpoints have them.
struct Int2Format : NarrowIntBase<Int2Format, 2> {
  static constexpr Format kId = Format::int2;
  static constexpr const char* kName = "int2";
  static constexpr Coding kCoding = {
      .max_code = 3, .braid_slices = 2, .has_minimum = true, .minimum_is_zero_point = true, .column_stride = 4};

  static int code(const std::uint8_t* slice, int column) { return slice[column / 4] >> column % 4 * 2 & 3; }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int slice, int step) {
    return rows.word(kCodesAt + kSliceBytes * slice + step / 4 * 4) >> step % 4 * 2 & 0x03030303;
  }
};

// Eight codes in a row fill three bytes. A slice has the first bytes of its four such octets, then their second and
// then their third, so that one shift serves all four.
struct Int3Format : NarrowIntBase<Int3Format, 3> {
  static constexpr Format kId = Format::int3;
  static constexpr const char* kName = "int3";
  static constexpr Coding kCoding = {
      .max_code = 7, .braid_slices = 2, .has_minimum = true, .minimum_is_zero_point = true, .column_stride = 8};

  static int code(const std::uint8_t* slice, int column) {
    const std::uint8_t* octet = slice + column / 8;
    return (octet[0] | octet[4] << 8 | octet[8] << 16) >> column % 8 * 3 & 7;
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int slice, int step) {
    constexpr std::uint32_t kAllBits = 0x07070707;
    const int at = kCodesAt + kSliceBytes * slice + 3 * step / 8 * 4;
    const int shift = 3 * step % 8;
    const std::uint32_t in_first_byte = (0xFFU >> shift) * 0x01010101 & kAllBits;
    auto codes = rows.word(at) >> shift & in_first_byte;
    if (in_first_byte != kAllBits) codes |= rows.word(at + 4) << (8 - shift) & (kAllBits ^ in_first_byte);
    return codes;
  }
};

}  // namespace hostmoe::kernels
