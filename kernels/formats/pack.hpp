// Packing, unpacking and decoding of whole rows, written once over a format's block.
#pragma once

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "kernels/formats/layout.hpp"
#include "kernels/shuffle.hpp"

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

template <int Width, int Bytes>
void interleave_field(const std::byte* field, std::size_t row_stride, std::byte* packed, std::uintptr_t upcoming) {
  constexpr int kWholeSquares = Bytes / 16 * 16;
  for (int offset = 0; offset < kWholeSquares; offset += 16) {
    HOSTMOE_UNROLL
    for (int line = 0; line < 16 * kPanelRows; line += kCacheLine) request_line(upcoming + offset * kPanelRows + line);
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += 16 / Width) {
      transpose_square<Width>(field + row * row_stride + offset, row_stride, packed + offset * kPanelRows + row * Width,
                              Width * kPanelRows);
    }
  }
  for (int offset = kWholeSquares; offset < Bytes; offset += Width) {
    request_line(upcoming + offset * kPanelRows);
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(packed + offset * kPanelRows + row * Width, field + row * row_stride + offset, Width);
    }
  }
}

template <class F>
void interleave_block(const std::byte* blocks, std::size_t row_stride, std::byte* packed, std::uintptr_t upcoming) {
  constexpr int kRowBytes = field_offset<F>(std::size(F::kFields));
  static_assert(kRowBytes + kPanelWideBytes<F> == F::kBlockBytes, "the fields must cover the block");
  [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    (interleave_field<F::kFields[Index].width, F::kFields[Index].width * F::kFields[Index].count>(
         blocks + field_offset<F>(Index), row_stride, packed + field_offset<F>(Index) * kPanelRows,
         upcoming + field_offset<F>(Index) * kPanelRows),
     ...);
  }
  (std::make_index_sequence<std::size(F::kFields)>());
  std::memcpy(packed + kRowBytes * kPanelRows, blocks + kRowBytes, kPanelWideBytes<F>);
}

// Missing rows and the rest of a last block are filled with zero bytes, which every format reads as 0.
template <class F>
void pack_panel(const std::byte* source, std::size_t row_stride, int rows, int columns, std::byte* panel,
                const std::byte* upcoming) {
  const std::size_t row_size = source_bytes<F>(columns);
  for (std::size_t at = 0; at < row_size; at += F::kBlockBytes, panel += kPackedBlockBytes<F>) {
    const std::uintptr_t ahead = bits_as<std::uintptr_t>(upcoming) + at * kPanelRows;
    const std::size_t present = std::min<std::size_t>(F::kBlockBytes, row_size - at);
    if (rows == kPanelRows && present == F::kBlockBytes) {
      interleave_block<F>(source + at, row_stride, panel, ahead);
    } else {
      std::byte padded[kPanelRows * F::kBlockBytes] = {};
      for (int row = 0; row < rows; ++row) {
        std::memcpy(padded + row * F::kBlockBytes, source + row * row_stride + at, present);
      }
      interleave_block<F>(padded, F::kBlockBytes, panel, ahead);
    }
  }
}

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
