// Turns floats into the operands of oneDNN's bf16 and int8 primitives. MatmulKernels in contract.hpp describes both.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class Simd>
void pair_columns(const float* values, int columns, std::uint32_t* out) {
  using F32 = typename Simd::F32;
  static_assert(Simd::kLanes == kPanelRows);
  for (int column = 0; column < columns; column += 2, values += 2 * kPanelRows, out += kPanelRows) {
    store(out, Simd::to_bf16_pair(load<F32>(values), load<F32>(values + kPanelRows)));
  }
}

template <class Simd>
bool split_bytes(const float* values, int count, float& scale, std::uint8_t* high, std::uint8_t* low) {
  using I32 = typename Simd::I32;
  I32 magnitudes{};
  for (int i = 0; i < count; i += Simd::kLanes) {
    const I32 magnitude = load<I32>(values + i) & 0x7FFFFFFF;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const auto largest = bits_as<float>(Simd::max_lane(magnitudes));  // NaN, if there is one
  constexpr float kSmallestInvertible = 0x1p-110F;
  const float inverse = largest >= kSmallestInvertible ? (kSplitOffset - 1) / largest : 0.0F;
  const auto coarse_below = bits_as<std::int32_t>(largest * 0x1p-11F);
  I32 coarse_lead{};  // of the values that are not zero, the coarse ones less the others
  for (int i = 0; i < count; i += Simd::kLanes) {
    const auto words = bits_as<I32>(load<typename Simd::F32>(values + i) * inverse + (kRoundingShift + kSplitOffset));
    Simd::store_i8(reinterpret_cast<std::int8_t*>(high + i), words >> 8);
    Simd::store_i8(reinterpret_cast<std::int8_t*>(low + i), words);
    const I32 magnitude = load<I32>(values + i) & 0x7FFFFFFF;
    coarse_lead += magnitude >= coarse_below ? -1 : magnitude != 0 ? 1 : 0;
  }
  scale = largest / (kSplitOffset - 1);
  int lead = 0;
  for (int lane = 0; lane < Simd::kLanes; ++lane) lead += coarse_lead[lane];
  return lead <= 0;
}

}  // namespace hostmoe::kernels
