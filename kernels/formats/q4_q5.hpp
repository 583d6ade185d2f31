#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Q4_0, Q4_1, Q5_0 and Q5_1: an fp16 scale; in the _1 formats an fp16 offset, where the others centre their codes; in
// the Q5 formats a word with each column's fifth bit; then 16 bytes, of which byte j holds columns j (low nibble) and j
// + 16.
template <Format Id, int Bits, bool HasOffset>
struct SmallBlockFormat {
  static constexpr int kOffsetAt = 2;
  static constexpr int kFifthBitsAt = HasOffset ? 4 : 2;
  static constexpr int kCodesAt = kFifthBitsAt + (Bits == 5 ? 4 : 0);
  static constexpr Recoding kRecoding = Id == Format::q4_0 ? Recoding::nibbles_by_16 : Recoding::none;

  static constexpr Format kId = Id;
  static constexpr char kName[] = {'q', '0' + Bits, '_', HasOffset ? '1' : '0', '\0'};
  static constexpr int kBlockColumns = 32;
  static constexpr int kBlockBytes = kCodesAt + 16;
  static constexpr Field kFields[2] = {{2, kFifthBitsAt / 2}, {4, Bits}};
  static constexpr Coding kCoding = {
      .max_code = (1 << Bits) - 1, .zero_point = HasOffset ? 0 : 1 << (Bits - 1), .has_minimum = HasOffset};

  static void decode(const std::uint8_t* block, float* out) {
    const float scale = f16_to_float(load<std::uint16_t>(block));
    for (int i = 0; i < kBlockColumns; ++i) {
      int code = block[kCodesAt + i % 16] >> i / 16 * 4 & 15;
      if constexpr (Bits == 5) code |= (block[kFifthBitsAt + i / 8] >> i % 8 & 1) << 4;
      out[i] = scale * static_cast<float>(code - kCoding.zero_point);
      if constexpr (HasOffset) out[i] += f16_to_float(load<std::uint16_t>(block + kOffsetAt));
    }
  }

  template <class Simd>
  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    // Multiplying by it copies bit i of a nibble to bit 4 of byte i, and no two copies meet.
    constexpr std::uint32_t kSpreadBits = 0x02040810;
    auto codes = split_nibbles(rows, kCodesAt, step);
    if constexpr (Bits == 5) codes |= (rows.word(kFifthBitsAt) >> 4 * step & 15) * kSpreadBits & 0x10101010;
    return codes;
  }

  template <class Simd>
  HOSTMOE_INLINE static void scales(PackedRows<Simd> rows, BlockScales<SmallBlockFormat, Simd>& out) {
    out.unit = rows.f16(0);
    if constexpr (HasOffset) {
      out.minimum_unit = rows.f16(kOffsetAt);
      out.minimums[0][0] = typename Simd::F32{} - 1.0F;
    }
  }
};

using Q40Format = SmallBlockFormat<Format::q4_0, 4, false>;
using Q41Format = SmallBlockFormat<Format::q4_1, 4, true>;
using Q50Format = SmallBlockFormat<Format::q5_0, 5, false>;
using Q51Format = SmallBlockFormat<Format::q5_1, 5, true>;

}  // namespace hostmoe::kernels
