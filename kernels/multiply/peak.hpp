// Loops of nothing but a kernel's multiplying instructions, which the benchmarks time to learn a core's peak.
#pragma once

#include "kernels/multiply/walk.hpp"

namespace hostmoe::kernels {

// step(sum, operand) returns the next sum, after `Products` multiply-adds in each lane. It must take the sum as an
// operand too, or the compiler would multiply only once.
template <class Simd, class Sum, int Products>
HOSTMOE_INLINE std::int64_t repeat_step(int rounds, auto step) {
  constexpr int kSums = Simd::kFloatShape.vectors * Simd::kFloatShape.tokens;  // They fit, and hide the latency.
  std::uint32_t zeros[kSums] = {};
  std::uint32_t* unknown = opaque(+zeros);
  const auto operand = Simd::broadcast(unknown);
  Sum sums[kSums];
  HOSTMOE_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = bits_as<Sum>(Simd::broadcast(unknown + i));
  for (int round = 0; round < rounds; ++round) {
    HOSTMOE_UNROLL
    for (Sum& sum : sums) sum = step(sum, operand);
  }
  typename Simd::U32 all{};
  HOSTMOE_UNROLL
  for (const Sum& sum : sums) all |= bits_as<typename Simd::U32>(sum);
  for (int lane = 0; lane < Simd::kLanes; ++lane) opaque(all[lane]);
  return std::int64_t{2} * Products * Simd::kLanes * kSums * rounds;
}

template <class Simd>
std::int64_t float_peak(int rounds) {
  using F32 = typename Simd::F32;
  return repeat_step<Simd, F32, 1>(rounds, [](F32 sum, auto operand) {
    Simd::add_product(sum, sum, operand, 0);
    return sum;
  });
}

template <class Simd>
std::int64_t bf16_peak(int rounds) {
  using F32 = typename Simd::F32;
  using U32 = typename Simd::U32;
  return repeat_step<Simd, F32, 2>(
      rounds, [](F32 sum, U32 operand) { return Simd::dot_bf16(sum, bits_as<U32>(sum), operand); });
}

template <class Simd>
std::int64_t byte_peak(int rounds) {
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;
  using Pairs = typename Simd::Pairs;
  if constexpr (requires { Simd::kMatrixShape; }) {
    return repeat_step<Simd, I32, 8>(
        rounds, [](I32 sum, U32 operand) { return Simd::multiply_matrices(sum, bits_as<U32>(sum), operand); });
  } else if constexpr (Simd::kWideSums) {
    return repeat_step<Simd, I32, 4>(
        rounds, [](I32 sum, U32 operand) { return Simd::dot_bytes(sum, bits_as<U32>(sum), operand, 0); });
  } else {
    return repeat_step<Simd, Pairs, 4>(
        rounds, [](Pairs sum, U32 operand) { return Simd::dot(sum, bits_as<U32>(sum), operand); });
  }
}

}  // namespace hostmoe::kernels
