// What happens to a tile's sums: the activation after gate and up, the router weight after down.
#pragma once

#include "kernels/tiles/quantize.hpp"

namespace hostmoe::kernels {

template <class Simd>
HOSTMOE_INLINE typename Simd::F32 splat(float value) {
  return bits_as<typename Simd::F32>(Simd::broadcast(&value));
}

// e^x within 3e-7, as 2^n * e^r with |r| <= ln(2) / 2. It is infinite from 88.4 and never below e^-80.
template <class Simd>
HOSTMOE_INLINE typename Simd::F32 exponential(typename Simd::F32 x) {
  using F32 = typename Simd::F32;
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0.693359375F;  // 9 bits, so that n times it is exact
  constexpr float kLn2Low = -2.12194440e-4F;
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1.0F, 1.0F};

  x = x < -80.0F ? -80.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const F32 shifted = Simd::fma(x, splat<Simd>(kLog2E), splat<Simd>(kRoundingShift));
  const F32 n = shifted - kRoundingShift;
  const F32 r = Simd::fma(n, splat<Simd>(-kLn2Low), Simd::fma(n, splat<Simd>(-kLn2High), x));
  F32 series = splat<Simd>(1.0F / 720);
  HOSTMOE_UNROLL
  for (const float coefficient : kTaylor) series = Simd::fma(series, r, splat<Simd>(coefficient));
  return series * bits_as<F32>((bits_as<typename Simd::U32>(shifted) + 127) << 23);
}

template <class Simd>
void swiglu(const float* gate, const float* up, int count, float* out) {
  using F32 = typename Simd::F32;
  for (int i = 0; i < count; i += Simd::kLanes) {
    const F32 x = load<F32>(gate + i);
    store(out + i, x / (1.0F + exponential<Simd>(-x)) * load<F32>(up + i));
  }
}

template <class Simd>
void add_scaled(const float* values, float weight, int count, float* sums) {
  using F32 = typename Simd::F32;
  for (int i = 0; i < count; i += Simd::kLanes) {
    store(sums + i, Simd::fma(load<F32>(values + i), splat<Simd>(weight), load<F32>(sums + i)));
  }
}

}  // namespace hostmoe::kernels
