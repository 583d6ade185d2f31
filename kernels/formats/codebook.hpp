// What the codebook formats share. They have no kernels: each says how its block becomes one of a wide form, through
//   indices(block, slice)           if they are more than bytes: a slice's, two in each word
//   octets(block, slice, indices)   a word for each 8 columns of a slice, as its wide form describes
//   multipliers(block, slice)       the wide byte for a slice
//   shifts(block, slice)            in IQ1: the wide form's bits for a slice, as if it were the first
//   scale_bits(block)               the fp16 scale
// `block` is one row or a vector of rows, so that the scalar decoder and the kernel are the same few lines.
#pragma once

#include "kernels/formats/codebooks.hpp"
#include "kernels/formats/wide.hpp"

namespace hostmoe::kernels {

// An eighth bit in each byte makes the number of minus signs even. It sums the seven bits below it and no others.
HOSTMOE_INLINE constexpr auto add_parity(auto seven_bit_bytes) {
  auto parity = seven_bit_bytes ^ seven_bit_bytes << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return seven_bit_bytes | (parity & 0x80808080);
}

struct EvenSigns {
  constexpr EvenSigns() {
    for (std::uint32_t signs = 0; signs < sizeof bytes; ++signs) bytes[signs] = add_parity(signs) & 0xFF;
  }

  alignas(kCacheLine) std::uint8_t bytes[128] = {};
};

constexpr EvenSigns kEvenSigns;

// Calls put(offset, word) for all of the wide block but its scale.
template <class F>
HOSTMOE_INLINE void put_wide_words(auto block, auto put) {
  using Wide = typename F::Wide;
  using Word = decltype(block.word(0));
  // Where a lookup reads its indices lane by lane, it would wait for ones that had only just been computed.
  decltype(F::indices(block, 0)) indices[8];
  HOSTMOE_UNROLL
  for (int slice = 0; slice < 8; ++slice) indices[slice] = F::indices(block, slice);

  Word multipliers[2] = {};
  HOSTMOE_UNROLL
  for (int slice = 0; slice < 8; ++slice) multipliers[slice / 4] |= F::multipliers(block, slice) << slice % 4 * 8;
  put(Wide::kMultipliersAt, multipliers[0]);
  put(Wide::kMultipliersAt + 4, multipliers[1]);
  if constexpr (requires { Wide::kShiftsAt; }) {
    Word shifts{};
    HOSTMOE_UNROLL
    for (int slice = 0; slice < 8; ++slice) shifts |= F::shifts(block, slice) << 2 * slice;
    put(Wide::kShiftsAt, shifts);
  }

  // All of IQ3's slices at once would overflow the decoded-instruction cache.
  constexpr int kUnrolled = Wide::kSliceWords < 4 ? 8 : 4;
  for (int first = 0; first < (kUnrolled == 8 ? 8 : opaque(8)); first += kUnrolled) {
    HOSTMOE_UNROLL
    for (int i = 0; i < kUnrolled; ++i) {
      const int slice = first + i;
      const auto words = Wide::fold(F::octets(block, slice, indices[slice]));
      HOSTMOE_UNROLL
      for (int index = 0; index < Wide::kSliceWords; ++index)
        put(4 * (Wide::kSliceWords * slice + index), words.at[index]);
    }
  }
}

template <class F, class WideBlock>
struct CodebookBase {
  using Wide = WideBlock;
  static constexpr int kBlockColumns = Wide::kBlockColumns;

  static void decode(const std::uint8_t* bytes, float* out) {
    const ScalarBlock block{bytes};
    std::uint8_t wide[Wide::kBlockBytes];
    put_wide_words<F>(block, [&](int offset, std::uint32_t word) { store(wide + offset, word); });
    store<std::uint16_t>(wide + Wide::kScaleAt, F::scale_bits(block));
    Wide::decode(wide, out);
  }

  struct IndicesInBlock {};
  HOSTMOE_INLINE static IndicesInBlock indices(auto /*block*/, int /*slice*/) { return {}; }

  HOSTMOE_INLINE static auto scale_bits(auto block) { return block.half_word(0); }

 protected:
  // Element `index` of an array of `Bits`-bit numbers that starts at byte `offset`.
  template <int Bits>
  HOSTMOE_INLINE static auto element(auto block, int offset, int index) {
    constexpr int kInWord = 32 / Bits;
    return block.word(offset + index / kInWord * 4) >> index % kInWord * Bits & ((1U << Bits) - 1);
  }

  // Four indices take two words. As a rule those have the even and the odd ones in their halves. For byte permutes they
  // have what gather_bytes takes.

  // From their low bytes and the `Bits` further bits of each. Those lie `Apart` bits apart in the low half of `high`.
  template <int Bits, int Apart, class Block, class Word>
  HOSTMOE_INLINE static Several<Word, 2> join_indices(Block /*block*/, Word low, Word high) {
    if constexpr (Block::kPermutesBytes) {
      const Word spread = Block::Traits::bytes_from(high, -1, Apart - 1, 2 * Apart - 1, 3 * Apart - 1);
      return {low, (spread & ((1U << Bits) - 1) * 0x02020202) | (low >> 7 & 0x01010101)};
    } else {
      constexpr std::uint32_t kHighMask = ((1U << Bits) - 1) * 0x01000100;
      const Word both = high | high << (16 - 2 * Apart);
      return {(low & 0x00FF00FF) | (both << 8 & kHighMask),
              (low >> 8 & 0x00FF00FF) | (both << (8 - Apart) & kHighMask)};
    }
  }

  // From the low nine bits of each half.
  template <class Block, class Word>
  HOSTMOE_INLINE static Several<Word, 2> nine_bit_indices(Block /*block*/, Word even, Word odd) {
    if constexpr (Block::kPermutesBytes) {
      return {(even & 0x00FF00FF) | (odd << 8 & 0xFF00FF00), (even >> 7 & 0x00030003) | (odd << 1 & 0x03000300)};
    } else {
      return {even & 0x01FF01FF, odd & 0x01FF01FF};
    }
  }

  // Their entries, in order.
  template <const auto& Codebook, class Block, class Word>
  HOSTMOE_INLINE static Several<Word, 4> entries_of(Block block, const Several<Word, 2>& indices) {
    if constexpr (Block::kPermutesBytes) {
      return Block::Traits::template gather_bytes<Codebook>(indices.at[0], indices.at[1]);
    } else {
      return block.template entries_of_halves<Codebook>(indices);
    }
  }

  // The eight sign bits in byte `index`, each moved to the top of its column's nibble: by a shift for each byte where
  // there is one, and otherwise by the carry of an addition.
  template <class Block>
  HOSTMOE_INLINE static auto minus_signs(Block block, auto sign_bytes, int index) {
    if constexpr (Block::kPermutesBytes) {
      const int at = 8 * index;
      return Block::Traits::bytes_from(sign_bytes, at - 3, at - 2, at - 1, at) & 0x88888888;
    } else {
      return ((block.repeat_byte(sign_bytes, index) & 0x88442211) + 0x00446677) & 0x88888888;
    }
  }

  template <class Word>
  HOSTMOE_INLINE static Several<Word, 4> with_signs(auto block, Several<Word, 4> ranks, Word sign_bytes) {
    HOSTMOE_UNROLL
    for (int index = 0; index < 4; ++index) ranks.at[index] |= minus_signs(block, sign_bytes, index);
    return ranks;
  }

  template <class Block>
  HOSTMOE_INLINE static auto with_parity(Block /*block*/, auto seven_bit_bytes) {
    if constexpr (Block::kPermutesBytes) {
      return Block::Traits::permute_bytes(kEvenSigns.bytes, seven_bit_bytes);
    } else {
      return add_parity(seven_bit_bytes);
    }
  }

  // From four times seven bits in a row.
  template <class Block>
  HOSTMOE_INLINE static auto even_sign_bytes(Block block, auto word) {
    if constexpr (Block::kPermutesBytes) {
      return with_parity(block, Block::Traits::bytes_from(word, 0, 7, 14, 21));
    } else {
      const auto halves = (word & 0x3FFF) | (word << 2 & 0x3FFF0000);
      return add_parity(halves + (halves & 0x3F803F80));
    }
  }
};

}  // namespace hostmoe::kernels
