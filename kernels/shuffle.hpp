// Moving bytes within each 128 bits of a vector, which every CPU does in one instruction.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

using Bytes16 = Vector<std::uint8_t, 16>;

template <int Width, int Half, class Lanes, std::size_t... Lane>
HOSTMOE_INLINE Lanes zip(Lanes a, Lanes b, std::index_sequence<Lane...> /*lanes*/) {
  constexpr int kIn128Bits = 16 / sizeof(a[0]);
  constexpr int kInElement = Width / sizeof(a[0]);
  return __builtin_shufflevector(
      a, b,
      (Lane / kInElement % 2 * sizeof...(Lane) + Lane / kIn128Bits * kIn128Bits + Half * kIn128Bits / 2 +
       Lane % kIn128Bits / kInElement / 2 * kInElement + Lane % kInElement)...);
}

// The elements of the first or second halves of each 128 bits of `a` and `b`, in turns.
template <int Width, int Half, class Lanes>
HOSTMOE_INLINE Lanes zip(Lanes a, Lanes b) {
  return zip<Width, Half>(a, b, std::make_index_sequence<sizeof(a) / sizeof(a[0])>());
}

template <int Parity, class Lanes, std::size_t... Lane>
HOSTMOE_INLINE Lanes unzip_words(Lanes a, Lanes b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (Lane % 4 / 2 * sizeof...(Lane) + Lane / 4 * 4 + Lane % 2 * 2 + Parity)...);
}

// In each 128 bits, the even or the odd words of `a` and then those of `b`.
template <int Parity, class Lanes>
HOSTMOE_INLINE Lanes unzip_words(Lanes a, Lanes b) {
  return unzip_words<Parity>(a, b, std::make_index_sequence<sizeof(a) / 4>());
}

template <int Index, class Lanes, std::size_t... Lane>
HOSTMOE_INLINE Bytes16 strip_of(Lanes bytes, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(bytes, bytes, (16 * Index + Lane)...);
}

// One 128 bits of a vector of bytes.
template <int Index, class Lanes>
HOSTMOE_INLINE Bytes16 strip_of(Lanes bytes) {
  return strip_of<Index>(bytes, std::make_index_sequence<16>());
}

// From a byte for each nibble of two of AWQ's words, which have their even rows first, to a byte for each row.
HOSTMOE_INLINE Bytes16 in_awq_row_order(Bytes16 nibbles) {
  return __builtin_shufflevector(nibbles, nibbles, 0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
}

// Transposes the square of elements in each 128 bits of the rows.
template <int Width, class Lanes>
HOSTMOE_INLINE void transpose_squares(Lanes (&rows)[16 / Width]) {
  constexpr int kSide = 16 / Width;
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  HOSTMOE_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Lanes zipped[kSide];
    HOSTMOE_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      zipped[2 * i] = zip<Width, 0>(rows[i], rows[i + kSide / 2]);
      zipped[2 * i + 1] = zip<Width, 1>(rows[i], rows[i + kSide / 2]);
    }
    HOSTMOE_UNROLL
    for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
  }
}

// Transposes a square of elements that is 16 bytes wide.
template <int Width>
HOSTMOE_INLINE void transpose_square(const std::byte* from, std::size_t from_stride, std::byte* to,
                                     std::size_t to_stride) {
  Bytes16 rows[16 / Width];
  HOSTMOE_UNROLL
  for (int i = 0; i < 16 / Width; ++i) rows[i] = load<Bytes16>(from + i * from_stride);
  transpose_squares<Width>(rows);
  HOSTMOE_UNROLL
  for (int i = 0; i < 16 / Width; ++i) store(to + i * to_stride, rows[i]);
}

}  // namespace hostmoe::kernels
