// Decodes packed weights of any format to floats, one column of a panel's 16 rows after another. The float kernel and
// oneDNN multiply those, and a load that quantizes rounds them again.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <IntegerFormat F, class Simd>
HOSTMOE_INLINE void expand_rows(PackedRows<Simd> rows, float* out, int stride) {
  constexpr Coding kCoding = F::kCoding;
  BlockScales<F, Simd> scales;
  F::scales(rows, scales);
  for (int slice = 0; slice < kBlockSlices<F>; ++slice, out += kSliceColumns * stride) {
    HOSTMOE_UNROLL
    for (int step = 0; step < kSliceSteps; ++step) {
      const int group = step * kCoding.groups() / kSliceSteps;
      const auto scale = scales.factor(slice, group);
      const auto codes = F::codes(rows, slice / kCoding.braid_slices, slice % kCoding.braid_slices, step);
      HOSTMOE_UNROLL
      for (int i = 0; i < kStepColumns; ++i) {
        const auto code = kCoding.signed_bytes ? signed_byte<Simd>(codes, i) : Simd::lone_byte(codes, i);
        auto weights = scale * to_float<Simd>(code - kCoding.zero_point);
        if constexpr (kCoding.minimum_is_zero_point) {
          weights = scale * (to_float<Simd>(code) - scales.minimums[slice][group]);
        } else if constexpr (kCoding.has_minimum) {
          weights -= scales.minimum_unit * scales.minimums[slice][group];
        }
        store(out + column_at(step * kStepColumns + i, kCoding.column_stride) * stride, weights);
      }
    }
  }
}

// Where a float format's columns are read: in its block, or in a copy of that in fp16.
template <class F, class Simd>
class ColumnSource {
  static constexpr bool kCopies = requires(std::byte * block) { F::template to_f16<Simd>(block, block); };

 public:
  static constexpr int kColumnBytes = kPanelRows * (kCopies ? 2 : F::kBlockBytes / F::kBlockColumns);

  HOSTMOE_INLINE const std::byte* open(const std::byte* block) {
    if constexpr (kCopies) F::template to_f16<Simd>(block, copy_);
    return kCopies ? opaque(+copy_) : block;
  }

 private:
  alignas(kCacheLine) std::byte copy_[kCopies ? kColumnBytes * F::kBlockColumns : 1];
};

// Whether a float format's columns must still be multiplied by a factor, which its block has for each row.
template <class F, class Simd>
concept NeedsFactor = requires(PackedRows<Simd> rows) {
  F::factor(rows);
};

template <class F, class Simd, bool WithFactor = NeedsFactor<F, Simd>>
HOSTMOE_INLINE void expand_floats(const std::byte* block, float* out, int stride) {
  ColumnSource<F, Simd> source;
  const std::byte* from = source.open(block);
  for (int row = 0; row < kPanelRows; row += Simd::kLanes) {
    typename Simd::F32 factor{};
    if constexpr (WithFactor) factor = F::factor(PackedRows<Simd>{block, row});
    float* to = out + row;
    HOSTMOE_UNROLL
    for (int column = 0; column < F::kBlockColumns; ++column, to += stride) {
      const auto weights = F::column(PackedRows<Simd>{from, row}, column);
      store(to, WithFactor ? weights * factor : weights);
    }
  }
}

template <class F, class Simd>
[[gnu::noinline]] void expand(const std::byte* block, int columns, float* out, int stride) {
  for (int column = 0; column < columns; column += F::kBlockColumns, block += kPackedBlockBytes<F>) {
    float* to = out + column * stride;
    if constexpr (IntegerFormat<F>) {
      for (int row = 0; row < kPanelRows; row += Simd::kLanes) expand_rows<F, Simd>({block, row}, to + row, stride);
    } else {
      expand_floats<F, Simd>(block, to, stride);
    }
  }
}

}  // namespace hostmoe::kernels
