// A format is a struct that says how one row's weights are encoded, a block of columns at a time. The packers, the
// kernels for every instruction set and the tests are templates over it. This file has the terms in which it is
// written, and q8_0.hpp is a short example.
//
// Every format states:
//   kName                        its name in lower case
//   kId                          its enumerator. A private form, which only checkpoints or widening produce, has none
//   kBlockColumns, kBlockBytes   the size of one row's block, which is a whole number of slices
//   kFields                      the block's bytes, as series of 1-, 2- or 4-byte elements. Packing interleaves 16 rows
//                                element by element. A template must state the array's length, for Clang 14
//   decode(block, out)           the definition of the format, in scalar code
//
// An integer format means  weight = unit * multiplier * (code - zero_point) - minimum_unit * minimum,  and adds:
//   kCoding                          which of those terms it has; see Coding
//   codes(rows, braid, slice, step)  four codes of each row, a byte each. A braid is the slices whose codes
//                                    share bytes. It counts within the block, and the slice within the braid
//   scales(rows, out)                fills in the BlockScales
//
// A float format adds column(rows, c), which gives one column of each row. It may add factor(rows), which multiplies
// all columns of a block; kExactInBf16 with bf16_pair(rows, p); and to_f16(block, out), if `column` is to read such a
// copy of the block. The third kind of format has a codebook, and codebook.hpp describes it.
//
// A format that holds the planes of a safetensors checkpoint (see planes/encodings.hpp) may also state:
//   kCodesAt, kScaleAt   where the block has its codes and its scale, if that is not at its start
//   kZeroPointAt         where it has a zero point
//   kRecoding            how 4-bit codes must be reordered for the block; see Recoding in contract.hpp
//   kPanelWideBytes      bytes at the block's end that all rows of a panel agree on, which packing keeps only once
#pragma once

#include <cstddef>
#include <cstdint>

#include "hostmoe/weights.hpp"
#include "kernels/compiler.hpp"
#include "kernels/contract.hpp"
#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

inline constexpr int kCacheLine = 64;

// By default into L2. The address is an integer because it may lie outside any object.
template <bool IntoL1 = false>
HOSTMOE_INLINE void request_line(std::uintptr_t address) {
  __builtin_prefetch(bits_as<const void*>(address), 0, IntoL1 ? 3 : 2);
}

// A step is the four columns whose codes fill one 32-bit lane.
inline constexpr int kStepColumns = 4;
inline constexpr int kSliceSteps = kSliceColumns / kStepColumns;

// The column of a slice whose code is byte `index` of its steps.
HOSTMOE_INLINE constexpr int column_at(int index, int column_stride) {
  const int step = index / kStepColumns;
  return (step / column_stride * kStepColumns + index % kStepColumns) * column_stride + step % column_stride;
}

struct Field {
  int width;  // bytes in an element
  int count;
};

struct Coding {
  bool signed_bytes = false;  // codes are whole int8 values; otherwise they are small and unsigned
  int max_code = 0;
  int zero_point = 0;
  int braid_slices = 1;  // a braid is the slices whose codes share bytes
  int multipliers = 0;   // in a slice: none, one, or one for each half
  bool float_multipliers = false;
  bool has_minimum = false;            // one for each multiplier, and at least one in a slice
  bool minimum_is_zero_point = false;  // both units are the same, so decoding can subtract before it rounds

  // How far apart a step's four columns are. Codes that lie in order, several to a byte, then need only a shift and a
  // mask, and the activations are reordered instead.
  int column_stride = 1;

  [[nodiscard]] constexpr bool integer_multipliers() const { return multipliers > 0 && !float_multipliers; }
  [[nodiscard]] constexpr int groups() const { return multipliers == 2 ? 2 : 1; }
};

template <class F>
inline constexpr int kBlockSlices = F::kBlockColumns / kSliceColumns;

template <class F>
concept LooseFormat = (F::kRecoding != Recoding::none);

template <class F>
concept IntegerFormat = requires {
  F::kCoding;
};

template <class F>
concept CodebookFormat = requires {
  typename F::Wide;
};

template <class F>
concept Bf16Values = F::kExactInBf16;

template <class F>
inline constexpr int kPanelWideBytes = 0;

template <class F>
requires(F::kPanelWideBytes > 0) inline constexpr int kPanelWideBytes<F> = F::kPanelWideBytes;

template <class F>
inline constexpr int kPackedBlockBytes = (F::kBlockBytes - kPanelWideBytes<F>)*kPanelRows + kPanelWideBytes<F>;

template <class F>
HOSTMOE_INLINE std::size_t source_bytes(int columns) {
  return static_cast<std::size_t>(columns) * F::kBlockBytes / F::kBlockColumns;
}

// One vector of rows of a packed block. Elements are named by their offset in the source block: packing moves the
// element at offset o of row r to o * kPanelRows + r * width.
template <class Simd>
struct PackedRows {
  using Traits = Simd;
  static constexpr bool kPermutesBytes = requires { Simd::kPermutesBytes; };

  const std::byte* block;
  int first_row;

  [[nodiscard]] HOSTMOE_INLINE auto word(int offset) const { return load<typename Simd::U32>(at(offset, 4)); }
  [[nodiscard]] HOSTMOE_INLINE auto f16(int offset) const { return Simd::load_f16(at(offset, 2)); }
  [[nodiscard]] HOSTMOE_INLINE auto byte(int offset) const { return Simd::load_u8(at(offset, 1)); }
  [[nodiscard]] HOSTMOE_INLINE auto half_word(int offset) const { return Simd::load_u16(at(offset, 2)); }
  [[nodiscard]] HOSTMOE_INLINE auto bf16(int offset) const {
    return bits_as<typename Simd::F32>(half_word(offset) << 16);
  }

  // The entries that the low halves of the two words name, and then those that their high halves name.
  template <const auto& Codebook>
  HOSTMOE_INLINE static Several<typename Simd::U32, 4> entries_of_halves(
      const Several<typename Simd::U32, 2>& indices) {
    const auto& [even, odd] = indices.at;
    if constexpr (Simd::kGathersByLane) {
      const auto first = Simd::template gather_fields<Codebook, 2>(&even);
      const auto second = Simd::template gather_fields<Codebook, 2>(&odd);
      return {first.at[0], second.at[0], first.at[1], second.at[1]};
    } else {
      return {Simd::template gather<Codebook>(even & 0xFFFF), Simd::template gather<Codebook>(odd & 0xFFFF),
              Simd::template gather<Codebook>(even >> 16), Simd::template gather<Codebook>(odd >> 16)};
    }
  }

  // The entries that the four bytes of the words at `offset` name.
  template <const auto& Codebook>
  [[nodiscard]] HOSTMOE_INLINE Several<typename Simd::U32, 4> entries_of_bytes(int offset) const {
    if constexpr (kPermutesBytes) {
      return Simd::template gather_bytes<Codebook>(word(offset), typename Simd::U32{});
    } else if constexpr (Simd::kGathersByLane) {
      return Simd::template gather_fields<Codebook, 4>(at(offset, 4));
    } else {
      const auto indices = word(offset);
      return {Simd::template gather<Codebook>(indices & 0xFF), Simd::template gather<Codebook>(indices >> 8 & 0xFF),
              Simd::template gather<Codebook>(indices >> 16 & 0xFF), Simd::template gather<Codebook>(indices >> 24)};
    }
  }

  HOSTMOE_INLINE static auto repeat_byte(typename Simd::U32 words, int index) {
    return Simd::repeat_byte(words, index);
  }

  [[nodiscard]] HOSTMOE_INLINE const std::byte* at(int offset, int width) const {
    return block + (offset * kPanelRows + first_row * width);
  }
};

// One source row, with those members of PackedRows that serve the scalar decoders too.
struct ScalarBlock {
  static constexpr bool kPermutesBytes = false;

  const std::uint8_t* block;

  [[nodiscard]] std::uint32_t word(int offset) const { return load<std::uint32_t>(block + offset); }
  [[nodiscard]] std::uint32_t half_word(int offset) const { return load<std::uint16_t>(block + offset); }
  static std::uint32_t repeat_byte(std::uint32_t word, int index) { return (word >> 8 * index & 0xFF) * 0x01010101; }

  template <const auto& Codebook>
  static Several<std::uint32_t, 4> entries_of_halves(const Several<std::uint32_t, 2>& indices) {
    const auto [even, odd] = indices.at;
    return {Codebook[even & 0xFFFF], Codebook[odd & 0xFFFF], Codebook[even >> 16], Codebook[odd >> 16]};
  }

  template <const auto& Codebook>
  [[nodiscard]] Several<std::uint32_t, 4> entries_of_bytes(int offset) const {
    const std::uint8_t* index = block + offset;
    return {Codebook[index[0]], Codebook[index[1]], Codebook[index[2]], Codebook[index[3]]};
  }
};

// Shifts the words so that one bit takes the place of another.
HOSTMOE_INLINE auto moved(auto words, int from_bit, int to_bit) {
  return to_bit >= from_bit ? words << (to_bit - from_bit) : words >> (from_bit - to_bit);
}

// One bit of each byte, alone and in another place. A single shift does it only if its direction is known.
HOSTMOE_INLINE auto bit_of_bytes(auto words, int from_bit, int to_bit) {
  if (__builtin_constant_p(from_bit)) return moved(words, from_bit, to_bit) & 0x01010101U << to_bit;
  return (words >> from_bit & 0x01010101) << to_bit;
}

// A step of the 16 bytes at `offset`, where byte j holds columns j (low nibble) and j + 16.
template <class Simd>
HOSTMOE_INLINE typename Simd::U32 split_nibbles(PackedRows<Simd> rows, int offset, int step) {
  return rows.word(offset + step % 4 * 4) >> step / 4 * 4 & 0x0F0F0F0F;
}

// The signed value that stands in both halves of each lane.
template <class Simd>
HOSTMOE_INLINE typename Simd::I32 paired_value(typename Simd::Pairs twice) {
  return bits_as<typename Simd::I32>(twice) >> 16;
}

template <class Simd, class Integers>
HOSTMOE_INLINE typename Simd::F32 to_float(Integers values) {
  return __builtin_convertvector(bits_as<typename Simd::I32>(values), typename Simd::F32);
}

// The scales of one block, a lane for each row. Members that the Coding does not call for stay unset.
template <class F, class Simd>
struct BlockScales {
  static constexpr Coding kCoding = F::kCoding;

  typename Simd::F32 unit;
  typename Simd::F32 minimum_unit;
  typename Simd::Pairs multipliers[kBlockSlices<F>][kCoding.groups()];             // in both halves of a lane
  typename Simd::F32 factors[kCoding.float_multipliers ? kBlockSlices<F> : 1][2];  // in their place
  typename Simd::F32 minimums[kBlockSlices<F>][kCoding.groups()];

  // The unit times the multiplier, which is exact.
  [[nodiscard]] HOSTMOE_INLINE typename Simd::F32 factor(int slice, int group) const {
    if constexpr (kCoding.float_multipliers) return unit * factors[slice][group];
    if constexpr (kCoding.multipliers > 0) return unit * to_float<Simd>(paired_value<Simd>(multipliers[slice][group]));
    return unit;
  }
};

// Byte `index` of each lane.
template <class Simd>
HOSTMOE_INLINE typename Simd::I32 signed_byte(typename Simd::U32 words, int index) {
  return bits_as<typename Simd::I32>(words << (24 - 8 * index)) >> 24;
}

}  // namespace hostmoe::kernels
