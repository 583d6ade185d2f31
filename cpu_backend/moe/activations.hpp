// Rows of activations in the encodings that tiles read.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu_backend/moe/arithmetic.hpp"
#include "kernels/tile.hpp"

namespace hostmoe::moe {

enum class Encoding { floats, quantized };

// A view of workspace memory.
class ActivationRows {
 public:
  ActivationRows(std::byte* data, Encoding encoding, int columns)
      : data_(data), encoding_(encoding), stride_(row_stride(encoding, columns)) {}

  // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
  static std::size_t row_stride(Encoding encoding, int columns) {
    constexpr std::size_t kCacheLine = 64;
    const std::size_t slice_bytes =
        encoding == Encoding::floats ? sizeof(float) * kernels::kSliceColumns : sizeof(kernels::QuantizedSlice);
    return (divide_up(divide_up(columns, kernels::kSliceColumns) * slice_bytes, kCacheLine) | 1U) * kCacheLine;
  }

  [[nodiscard]] void* row(int index) const { return data_ + index * stride_; }

  // `column` and `count` are multiples of kSliceColumns.
  void write(const kernels::KernelTable& kernels, int index, int column, const float* values, int count) const {
    if (encoding_ == Encoding::floats) {
      std::copy_n(values, count, static_cast<float*>(row(index)) + column);
    } else {
      kernels.quantize(values, count,
                       static_cast<kernels::QuantizedSlice*>(row(index)) + column / kernels::kSliceColumns);
    }
  }

 private:
  std::byte* data_;
  Encoding encoding_;
  std::size_t stride_;
};

}  // namespace hostmoe::moe
