// What the codebook formats share. They have no kernels: each says how its block becomes one of a WideFormat, through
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
  static std::uint32_t repeat_byte(std::uint32_t word, int index) { return (word >> 8 * index & 0xFF) * 0x01010101; }

  template <const auto& Codebook>
  static std::uint32_t entry(std::uint32_t index) {
    return Codebook[index];
  }

  template <const auto& Codebook>
  [[nodiscard]] std::uint32_t entry_at(int offset, int index) const {
    return Codebook[block[offset + index]];
  }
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

  // The eight sign bits in byte `index`, each moved to the top of its column's nibble by the carry of an addition.
  HOSTMOE_INLINE static auto minus_signs(auto block, auto sign_bytes, int index) {
    return ((block.repeat_byte(sign_bytes, index) & 0x88442211) + 0x00446677) & 0x88888888;
  }

  // An eighth bit in each byte makes the number of minus signs even. It sums the seven bits below it and no others.
  HOSTMOE_INLINE static auto with_parity(auto seven_bit_bytes) {
    auto parity = seven_bit_bytes ^ seven_bit_bytes << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return seven_bit_bytes | (parity & 0x80808080);
  }

  // From four times seven bits in a row.
  HOSTMOE_INLINE static auto even_sign_bytes(auto word) {
    const auto halves = (word & 0x3FFF) | (word << 2 & 0x3FFF0000);
    return with_parity(halves + (halves & 0x3F803F80));
  }
};

}  // namespace hostmoe::kernels
