// Unpacking and decoding of whole rows, written once over a format's block.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/formats/layout.hpp"
#include "kernels/formats/unpack_field.hpp"

namespace hostmoe::kernels {

template <class F>
void unpack_row(const std::byte* panel, int row, int columns, std::byte* out) {
  const std::size_t row_size = source_bytes<F>(columns);
  for (std::size_t at = 0; at < row_size; at += F::kBlockBytes, panel += kPackedBlockBytes<F>) {
    std::byte block[F::kBlockBytes];
    int offset = 0;
    for (const Field field : F::kFields) {
      for (int i = 0; i < field.count; ++i, offset += field.width) {
        std::memcpy(block + offset, panel + offset * kPanelRows + row * field.width, field.width);
      }
    }
    std::copy_n(panel + offset * kPanelRows, kPanelWideBytes<F>, block + offset);
    std::memcpy(out + at, block, std::min<std::size_t>(F::kBlockBytes, row_size - at));
  }
}

template <class F, std::size_t Index = 0>
HOSTMOE_INLINE void unpack_fields(const std::byte* packed, std::byte* out, std::size_t stride) {
  if constexpr (Index < std::size(F::kFields)) {
    constexpr int kBytes = F::kFields[Index].width * F::kFields[Index].count;
    unpack_field<F::kFields[Index].width>(packed, kBytes, out, stride);
    unpack_fields<F, Index + 1>(packed + kBytes * kPanelRows, out + kBytes, stride);
  }
}

template <class F>
void unpack_blocks(const std::byte* packed, int blocks, std::byte* out, std::size_t stride) {
  for (int block = 0; block < blocks; ++block)
    unpack_fields<F>(packed + block * kPackedBlockBytes<F>, out + block * F::kBlockBytes, stride);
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
