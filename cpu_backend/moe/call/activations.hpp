// Rows of activations in the encodings that kernels read.
#pragma once

#include <cstddef>

#include "base/rounding.hpp"
#include "kernels/contract.hpp"

namespace hostmoe::moe {

// A view of workspace memory.
class ActivationRows {
 public:
  ActivationRows(std::byte* data, const kernels::InputCodec& codec, std::size_t stride)
      : data_(data), codec_(codec), stride_(stride) {}

  // The stride is an odd number of cache lines, so that the rows of a tile fall into different cache sets.
  static std::size_t row_stride(const kernels::InputCodec& codec, int columns) {
    return (divide_up(divide_up(columns, kernels::kSliceColumns) * codec.slice_bytes, kCacheLineBytes) | 1U) *
           kCacheLineBytes;
  }

  [[nodiscard]] std::byte* row(int index) const { return data_ + index * stride_; }

  // `column` and `count` are multiples of kSliceColumns.
  void write(int index, int column, const float* values, int count) const {
    codec_.encode(values, count, row(index) + column / kernels::kSliceColumns * codec_.slice_bytes);
  }

 private:
  std::byte* data_;
  const kernels::InputCodec& codec_;
  std::size_t stride_;
};

}  // namespace hostmoe::moe
