// Packing and decoding of whole rows, written once over a format's block.
#pragma once

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

template <class F>
constexpr int field_offset(std::size_t index) {
  int offset = 0;
  for (std::size_t i = 0; i < index; ++i) offset += F::kFields[i].width * F::kFields[i].count;
  return offset;
}

template <class F>
constexpr std::size_t source_bytes(int columns) {
  return static_cast<std::size_t>(columns) * F::kBlockBytes / F::kBlockColumns;
}

template <class F, std::size_t Index>
void interleave_field(const std::byte* blocks, std::size_t row_stride, std::byte* packed) {
  constexpr Field kField = F::kFields[Index];
  for (int offset = field_offset<F>(Index); offset < field_offset<F>(Index + 1); offset += kField.width) {
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(packed + offset * kPanelRows + row * kField.width, blocks + row * row_stride + offset, kField.width);
    }
  }
}

template <class F>
void interleave_block(const std::byte* blocks, std::size_t row_stride, std::byte* packed) {
  static_assert(field_offset<F>(std::size(F::kFields)) == F::kBlockBytes, "the fields must cover the block");
  [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    (interleave_field<F, Index>(blocks, row_stride, packed), ...);
  }
  (std::make_index_sequence<std::size(F::kFields)>());
}

// Missing rows and the rest of a float format's last block are filled with zero bytes, which every format reads as 0.
template <class F>
void pack_panel(const std::byte* source, int rows, int columns, std::byte* panel) {
  const std::size_t row_stride = source_bytes<F>(columns);
  for (std::size_t at = 0; at < row_stride; at += F::kBlockBytes) {
    const std::size_t present = std::min<std::size_t>(F::kBlockBytes, row_stride - at);
    if (rows == kPanelRows && present == F::kBlockBytes) {
      interleave_block<F>(source + at, row_stride, panel + at * kPanelRows);
    } else {
      std::byte padded[kPanelRows * F::kBlockBytes] = {};
      for (int row = 0; row < rows; ++row) {
        std::memcpy(padded + row * F::kBlockBytes, source + row * row_stride + at, present);
      }
      interleave_block<F>(padded, F::kBlockBytes, panel + at * kPanelRows);
    }
  }
}

template <class F>
void decode_row(const std::byte* source, int columns, float* out) {
  for (int column = 0; column < columns; column += F::kBlockColumns) {
    const int present = std::min(F::kBlockColumns, columns - column);
    std::uint8_t block[F::kBlockBytes] = {};
    float values[F::kBlockColumns];
    std::memcpy(block, source + source_bytes<F>(column), source_bytes<F>(present));
    F::decode(block, values);
    std::copy_n(values, present, out + column);
  }
}

}  // namespace hostmoe::kernels
