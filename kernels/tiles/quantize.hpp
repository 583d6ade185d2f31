// Rounds activations to 8 bits, a slice at a time.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class Simd>
HOSTMOE_INLINE void sum_codes(QuantizedSlice& slice) {
  using I16 = std::int16_t __attribute__((vector_size(16)));
  using U16 = std::uint16_t __attribute__((vector_size(16)));
  I16 whole{};
  HOSTMOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto bytes = load<I16>(slice.codes + 16 * half);
    I16 sums = (bytes >> 8) + (bits_as<I16>(bits_as<U16>(bytes) << 8) >> 8);
    sums += __builtin_shufflevector(sums, sums, 4, 5, 6, 7, 0, 1, 2, 3);
    sums += __builtin_shufflevector(sums, sums, 2, 3, 0, 1, 6, 7, 4, 5);
    __builtin_memcpy(slice.half_pair_sums[half], &sums, sizeof slice.half_pair_sums[half]);
    whole += sums;
  }
  __builtin_memcpy(slice.pair_sums, &whole, sizeof slice.pair_sums);
  slice.sum = slice.scale * static_cast<float>(whole[0] + whole[1]);
}

template <class Simd>
HOSTMOE_INLINE void round_codes(const float* values, QuantizedSlice& slice) {
  using I32 = typename Simd::I32;
  // Compared as integers, NaN is the largest magnitude. It becomes the scale, and so reaches the output.
  I32 magnitudes{};
  HOSTMOE_UNROLL
  for (int i = 0; i < kSliceColumns; i += Simd::kLanes) {
    const I32 magnitude = load<I32>(values + i) & 0x7FFFFFFF;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const auto largest = bits_as<float>(Simd::max_lane(magnitudes));
  constexpr float kSmallestInvertible = 0x1p-120F;
  const float inverse = largest >= kSmallestInvertible ? 127.0F / largest : 0.0F;
  slice.scale = largest * (1.0F / 127.0F);
  HOSTMOE_UNROLL
  for (int i = 0; i < kSliceColumns; i += Simd::kLanes) {
    Simd::store_i8(slice.codes + i, bits_as<I32>(load<typename Simd::F32>(values + i) * inverse + kRoundingShift));
  }
}

template <class Simd>
void quantize(const float* values, int count, QuantizedSlice* out) {
  // Two loops, so that the wide loads of the second do not wait for the narrow stores of the first.
  for (int slice = 0; slice < count / kSliceColumns; ++slice)
    round_codes<Simd>(values + slice * kSliceColumns, out[slice]);
  for (int slice = 0; slice < count / kSliceColumns; ++slice) sum_codes<Simd>(out[slice]);
}

}  // namespace hostmoe::kernels
