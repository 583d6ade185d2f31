// Moving bytes within 128-bit vectors, which every CPU has.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

using Bytes16 = std::uint8_t __attribute__((vector_size(16)));

// The elements of the first or second halves of `a` and `b`, in turns: one instruction on x86 and Arm.
template <int Width, int Half, std::size_t... Byte>
HOSTMOE_INLINE Bytes16 zip(Bytes16 a, Bytes16 b, std::index_sequence<Byte...> /*bytes*/) {
  return __builtin_shufflevector(a, b, (Byte / Width % 2 * 16 + 8 * Half + Byte / Width / 2 * Width + Byte % Width)...);
}

template <int Width, int Half>
HOSTMOE_INLINE Bytes16 zip(Bytes16 a, Bytes16 b) {
  return zip<Width, Half>(a, b, std::make_index_sequence<16>());
}

// Transposes a square of elements that is 16 bytes wide.
template <int Width>
HOSTMOE_INLINE void transpose_square(const std::byte* from, std::size_t from_stride, std::byte* to,
                                     std::size_t to_stride) {
  constexpr int kSide = 16 / Width;
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  Bytes16 rows[kSide];
  HOSTMOE_UNROLL
  for (int i = 0; i < kSide; ++i) rows[i] = load<Bytes16>(from + i * from_stride);
  HOSTMOE_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Bytes16 zipped[kSide];
    HOSTMOE_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      zipped[2 * i] = zip<Width, 0>(rows[i], rows[i + kSide / 2]);
      zipped[2 * i + 1] = zip<Width, 1>(rows[i], rows[i + kSide / 2]);
    }
    HOSTMOE_UNROLL
    for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
  }
  HOSTMOE_UNROLL
  for (int i = 0; i < kSide; ++i) store(to + i * to_stride, rows[i]);
}

}  // namespace hostmoe::kernels
