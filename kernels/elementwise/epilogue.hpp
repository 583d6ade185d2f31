// What happens to a product's sums. Each gets its scale and bias. Those of gate and up then go through the activation
// function, and those of down are added to the output, times the router's weight.
#pragma once

#include "kernels/formats/layout.hpp"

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

// cap * tanh(x / cap), which is x for an infinite cap. Near 0 the quotient would cancel, so a series takes over.
template <class Simd>
HOSTMOE_INLINE typename Simd::F32 soft_cap(typename Simd::F32 x, float cap) {
  using F32 = typename Simd::F32;
  const F32 y = x * (1 / cap);
  const F32 square = y * y;
  const F32 series =
      1.0F + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835))));
  return square < 0.09F ? x * series : cap * (1.0F - 2.0F / (1.0F + exponential<Simd>(2.0F * y)));
}

// x times the normal distribution's share below it. With z = |x| / sqrt(2) and t = 1 / (1 + z / 2), the smaller share
// is t * exp(-z^2) times a smooth function of t. The polynomial is a least-squares fit to that, within 1e-6 of its
// value.
template <class Simd>
HOSTMOE_INLINE typename Simd::F32 exact_gelu(typename Simd::F32 x) {
  using F32 = typename Simd::F32;
  constexpr float kFit[] = {-0.0312566595F, 0.0249949731F, 0.0480415764F, -0.0516724988F, -0.085962832F,
                            0.0728804416F,  0.279470445F,  0.343580349F,  0.255395682F};
  const F32 t = 1.0F / (1.0F + (x < 0.0F ? -x : x) * 0.353553391F);
  F32 series{};
  HOSTMOE_UNROLL
  for (const float coefficient : kFit) series = Simd::fma(series, t - 0.5F, splat<Simd>(coefficient));
  const F32 tail = t * series * exponential<Simd>(-0.5F * x * x);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

// Every comparison lets NaN through. An activation without a gate ignores that array's values.
template <class Simd>
void activate(const Activation& activation, const float* gate, const float* up, int count, float* out) {
  using F32 = typename Simd::F32;
  const F32 limit = splat<Simd>(activation.limit);
  const auto capped = [&](F32 x) { return x > limit ? limit : x; };
  const auto times_sigmoid = [](F32 x, F32 argument) { return x / (1.0F + exponential<Simd>(-argument)); };
  const auto each = [&](auto formula) {
    for (int i = 0; i < count; i += Simd::kLanes) store(out + i, formula(load<F32>(gate + i), load<F32>(up + i)));
  };
  const auto clamped = [&](F32 x) { return -capped(-capped(x)); };
  const auto positive = [](F32 x) { return x < 0.0F ? F32{} : x; };
  // 1 + tanh(y) is twice sigmoid(2y), so these are twice sqrt(2 / pi), and that times 0.044715.
  constexpr float kGeluLinear = 1.59576912F;
  constexpr float kGeluCubic = 0.0713548163F;
  const auto gelu = [&](F32 x) { return times_sigmoid(x, x * (kGeluLinear + kGeluCubic * x * x)); };
  const float alpha = activation.alpha;
  switch (activation.kind) {
    case ActivationKind::swiglu:
      return each([&](F32 g, F32 u) { return times_sigmoid(capped(g), capped(g)) * clamped(u); });
    case ActivationKind::swiglu_capped:
      return each([&](F32 g, F32 u) { return capped(times_sigmoid(g, g)) * clamped(u); });
    case ActivationKind::swiglu_oai:
      return each([&](F32 g, F32 u) { return times_sigmoid(capped(g), alpha * capped(g)) * (clamped(u) + 1.0F); });
    case ActivationKind::geglu: return each([&](F32 g, F32 u) { return gelu(g) * u; });
    case ActivationKind::relu2: return each([](F32 /*g*/, F32 u) { return u < 0.0F ? F32{} : u * u; });
    case ActivationKind::situ:
      return each(
          [&](F32 g, F32 u) { return times_sigmoid(soft_cap<Simd>(g, alpha), g) * soft_cap<Simd>(u, limit[0]); });
    case ActivationKind::reglu: return each([&](F32 g, F32 u) { return positive(g) * u; });
    case ActivationKind::geglu_erf: return each([](F32 g, F32 u) { return exact_gelu<Simd>(g) * u; });
    case ActivationKind::silu: return each([&](F32 /*g*/, F32 u) { return times_sigmoid(u, u); });
    case ActivationKind::relu: return each([&](F32 /*g*/, F32 u) { return positive(u); });
    case ActivationKind::gelu: return each([&](F32 /*g*/, F32 u) { return gelu(u); });
    case ActivationKind::gelu_erf: return each([](F32 /*g*/, F32 u) { return exact_gelu<Simd>(u); });
  }
}

template <class Simd>
void scale_and_shift(float* values, float scale, const float* row_scales, const float* bias, int count) {
  using F32 = typename Simd::F32;
  for (int i = 0; i < count; i += Simd::kLanes) {
    const F32 factor = row_scales != nullptr ? load<F32>(row_scales + i) * scale : splat<Simd>(scale);
    store(values + i, Simd::fma(load<F32>(values + i), factor, bias != nullptr ? load<F32>(bias + i) : F32{}));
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
