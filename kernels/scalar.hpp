// Unaligned loads and small floats, one value at a time.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/compiler.hpp"

namespace hostmoe::kernels {

// GCC drops the attribute from an alias that depends on a template parameter.
template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};

template <class T, int Bytes>
using Vector = typename VectorOf<T, Bytes>::Type;

static_assert(std::endian::native == std::endian::little, "the weight formats are read as little-endian words");

template <class T>
HOSTMOE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
HOSTMOE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
HOSTMOE_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

// Adding this leaves a small float's nearest integer, in two's complement, in the low bits of the sum.
inline constexpr float kRoundingShift = 0x1.8p23F;

HOSTMOE_INLINE float bf16_to_float(std::uint16_t bits) { return bits_as<float>(std::uint32_t{bits} << 16); }

HOSTMOE_INLINE std::uint16_t float_to_bf16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const std::uint32_t rounded = is_nan ? bits | 0x00400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return static_cast<std::uint16_t>(rounded >> 16);
}

HOSTMOE_INLINE float f16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits & 0x8000U} << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const auto subnormal = bits_as<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return bits_as<float>(sign | (magnitude < 0x0400 ? subnormal : (magnitude << 13) + (rebias << 23)));
}

// An E4M3 value with its bits moved to their places in an fp16 is exact, subnormals too, but smaller by this factor.
inline constexpr int kE4m3Shift = 8;
inline constexpr float kE4m3Factor = 1 << kE4m3Shift;

HOSTMOE_INLINE float e4m3_to_float(std::uint8_t bits) {
  const std::uint16_t magnitude = (bits & 0x7F) == 0x7F ? 0x7E00 : (bits & 0x7F) << 7;
  return f16_to_float((bits & 0x80) << 8 | magnitude) * kE4m3Factor;
}

HOSTMOE_INLINE float e8m0_to_float(std::uint8_t bits) {
  return bits == 0xFF ? __builtin_nanf("") : bits == 0 ? 0x1p-127F : bits_as<float>(std::uint32_t{bits} << 23);
}

HOSTMOE_INLINE std::uint16_t float_to_f16(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  std::uint32_t half = 0;
  if (magnitude > 0x7F800000) {
    half = 0x7E00;
  } else if (magnitude >= bits_as<std::uint32_t>(65520.0F)) {
    half = 0x7C00;
  } else if (magnitude < bits_as<std::uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, like subnormal halves, so the addition does the rounding.
    half = bits_as<std::uint32_t>(bits_as<float>(magnitude) + 0.5F) - bits_as<std::uint32_t>(0.5F);
  } else {
    half = (magnitude - ((127U - 15U) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  }
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000) | half);
}

}  // namespace hostmoe::kernels
