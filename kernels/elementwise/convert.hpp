// Converts rows of activations between float and the two 16-bit types in which runtimes keep them, fp16 and bf16.
#pragma once

#include <cstdint>

#include "kernels/scalar.hpp"

namespace hostmoe::kernels {

template <class Simd>
void from_f16(const std::uint16_t* values, int count, float* out) {
  int i = 0;
  for (; i + Simd::kLanes <= count; i += Simd::kLanes) store(out + i, Simd::load_f16(values + i));
  for (; i < count; ++i) out[i] = f16_to_float(values[i]);
}

template <class Simd>
void to_f16(const float* values, int count, std::uint16_t* out) {
  int i = 0;
  for (; i + Simd::kLanes <= count; i += Simd::kLanes) Simd::store_f16(out + i, load<typename Simd::F32>(values + i));
  for (; i < count; ++i) out[i] = float_to_f16(values[i]);
}

// The compiler vectorizes these two. They are templates so that each target gets a copy of its own.
template <class Simd>
void from_bf16(const std::uint16_t* values, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = bf16_to_float(values[i]);
}

template <class Simd>
void to_bf16(const float* values, int count, std::uint16_t* out) {
  for (int i = 0; i < count; ++i) out[i] = float_to_bf16(values[i]);
}

}  // namespace hostmoe::kernels
