// Decodes packed weights to floats, for the float tile and for oneDNN.
#pragma once

#include "kernels/tiles/walk.hpp"

namespace hostmoe::kernels {

template <IntegerFormat F, class Simd>
HOSTMOE_INLINE void expand_rows(PackedRows<Simd> rows, float* out, int stride) {
  constexpr Coding kCoding = F::kCoding;
  BlockScales<F, Simd> scales;
  F::scales(rows, scales);
  for (int slice = 0; slice < kBlockSlices<F>; ++slice) {
    HOSTMOE_UNROLL
    for (int step = 0; step < kSliceSteps; ++step) {
      const int group = step * kCoding.groups() / kSliceSteps;
      const auto scale = scales.factor(slice, group);
      const auto codes = F::codes(rows, slice / kCoding.run_slices, slice % kCoding.run_slices, step);
      HOSTMOE_UNROLL
      for (int i = 0; i < kStepColumns; ++i, out += stride) {
        const auto code = kCoding.signed_bytes ? signed_byte<Simd>(codes, i) : unsigned_byte<Simd>(codes, i);
        auto weights = scale * to_float<Simd>(code - kCoding.zero_point);
        if constexpr (kCoding.minimum_is_zero_point) {
          weights = scale * (to_float<Simd>(code) - scales.minimums[slice][group]);
        } else if constexpr (kCoding.has_minimum) {
          weights -= scales.minimum_unit * scales.minimums[slice][group];
        }
        store(out, weights);
      }
    }
  }
}

// A vector of rows of a float format's block, which it reads a few columns at a time.
template <class F, class Simd>
class FloatColumns {
 public:
  FloatColumns() = default;

  HOSTMOE_INLINE explicit FloatColumns(PackedRows<Simd> block) {
    if constexpr (kHasFactor) factor_ = F::factor(block);
  }

  [[nodiscard]] HOSTMOE_INLINE typename Simd::F32 at(PackedRows<Simd> rows, int column) const {
    return kHasFactor ? F::column(rows, column) * factor_ : F::column(rows, column);
  }

 private:
  static constexpr bool kHasFactor = requires(PackedRows<Simd> rows) { F::factor(rows); };
  typename Simd::F32 factor_{};
};

template <class F, class Simd>
HOSTMOE_INLINE void expand_rows(PackedRows<Simd> rows, float* out, int stride) {
  const FloatColumns<F, Simd> columns(rows);
  HOSTMOE_UNROLL
  for (int column = 0; column < F::kBlockColumns; ++column, out += stride) store(out, columns.at(rows, column));
}

template <class F, class Simd>
[[gnu::noinline]] void expand(const std::byte* block, int columns, float* out, int stride) {
  for (int column = 0; column < columns; column += F::kBlockColumns, block += kPackedBlockBytes<F>) {
    for (int row = 0; row < kPanelRows; row += Simd::kLanes) {
      expand_rows<F, Simd>({block, row}, out + column * stride + row, stride);
    }
  }
}

}  // namespace hostmoe::kernels
