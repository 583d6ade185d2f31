// What is known about each format at run time, whatever the instruction set.
#pragma once

#include <cstddef>
#include <string_view>

#include "hostmoe/weights.hpp"
#include "kernels/tile.hpp"

namespace hostmoe::kernels {

struct FormatInfo {
  std::string_view name;
  int block_columns;
  int block_bytes;
  int row_multiple;  // what a source row's length must be a multiple of

  // The scalar definition of the format.
  void (*decode_row)(const std::byte* source, int columns, float* out);

  // Interleaves up to kPanelRows consecutive source rows.
  void (*pack_panel)(const std::byte* source, int rows, int columns, std::byte* panel);

  [[nodiscard]] int packed_columns(int columns) const {
    return (columns + block_columns - 1) / block_columns * block_columns;
  }

  [[nodiscard]] std::size_t panel_bytes(int columns) const {
    return static_cast<std::size_t>(packed_columns(columns) / block_columns) * block_bytes * kPanelRows;
  }
};

// Throws Error for a value that is no enumerator.
const FormatInfo& format_info(Format format);

}  // namespace hostmoe::kernels
