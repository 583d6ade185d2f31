// What the codebook formats share. They have no tiles: each says how its block becomes one of a WideFormat, through
//   octet(block, slice, index)   the wide word for 8 columns
//   multipliers(block, slice)    the wide byte for a slice
//   scale_bits(block)            the fp16 scale
// `block` is one row or a vector of rows, so that the scalar decoder and the kernel are the same few lines.
#pragma once

#include "kernels/formats/codebooks.hpp"
#include "kernels/formats/wide.hpp"

namespace hostmoe::kernels {

struct ScalarBlock {
  const std::uint8_t* block;

  [[nodiscard]] std::uint32_t word(int offset) const { return load<std::uint32_t>(block + offset); }
  [[nodiscard]] std::uint32_t half_word(int offset) const { return load<std::uint16_t>(block + offset); }
  static std::uint32_t entry(const std::uint32_t* codebook, std::uint32_t index) { return codebook[index]; }
};

template <class F, class WideBlock>
struct CodebookBase {
  using Wide = WideBlock;
  static constexpr int kBlockColumns = Wide::kBlockColumns;
  static constexpr int kRowMultiple = kBlockColumns;

  static void decode(const std::uint8_t* bytes, float* out) {
    const ScalarBlock block{bytes};
    std::uint8_t wide[Wide::kBlockBytes];
    for (int index = 0; index < 32; ++index) store(wide + 4 * index, F::octet(block, index / 4, index % 4));
    for (int slice = 0; slice < 8; ++slice) wide[Wide::kMultipliersAt + slice] = F::multipliers(block, slice);
    store<std::uint16_t>(wide + Wide::kScaleAt, F::scale_bits(block));
    Wide::decode(wide, out);
  }

  HOSTMOE_INLINE static auto scale_bits(auto block) { return block.half_word(0); }

 protected:
  // Element `index` of an array of `Bits`-bit numbers that starts at byte `offset`.
  template <int Bits>
  HOSTMOE_INLINE static auto element(auto block, int offset, int index) {
    constexpr int kInWord = 32 / Bits;
    return block.word(offset + index / kInWord * 4) >> index % kInWord * Bits & ((1U << Bits) - 1);
  }

  // Eight sign bits, each moved to the top of its column's nibble. The copies that the products make never meet.
  HOSTMOE_INLINE static auto minus_signs(auto bits) {
    constexpr std::uint32_t kSpread = 0x01020408;
    return ((bits & 15) * kSpread & 0x08080808) | ((bits & 0xF0) * kSpread & 0x80808080);
  }

  // The same from seven bits: the eighth makes their number even.
  HOSTMOE_INLINE static auto even_minus_signs(auto seven_bits) {
    auto parity = seven_bits ^ seven_bits << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return minus_signs(seven_bits | (parity & 0x80));
  }
};

}  // namespace hostmoe::kernels
