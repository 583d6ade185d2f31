// What is known about each format at run time, whatever the instruction set.
#pragma once

#include <cstddef>
#include <string_view>

#include "hostmoe/weights.hpp"
#include "kernels/contract.hpp"

namespace hostmoe::kernels {

// A public format or a private form.
struct FormatInfo {
  int index;  // in the list of formats; for a public one, its enumerator
  std::string_view name;
  int block_columns;
  int block_bytes;
  int packed_block_bytes;
  int row_multiple;  // of a source row's length: 1 if each weight has bytes of its own, and else a block
  int code_width;    // of the elements in its last field
  bool is_float;
  int wide_index;  // of the format that the kernels read: another one for a codebook format

  // The scalar definition of the format.
  void (*decode_row)(const std::byte* source, int columns, float* out);

  // One source row back from a packed panel.
  void (*unpack_row)(const std::byte* panel, int row, int columns, std::byte* out);

  // Some blocks of all of a panel's rows, which are `stride` apart in `out`. It leaves out panel-wide bytes.
  void (*unpack_blocks)(const std::byte* packed, int blocks, std::byte* out, std::size_t stride);

  // Some packed blocks of a codebook format back from those of its wide form. It is null for other formats.
  void (*narrow_blocks)(const std::byte* wide, int blocks, std::byte* out) = nullptr;

  [[nodiscard]] const FormatInfo& wide() const;
  [[nodiscard]] std::optional<Format> public_id() const;

  // The bytes at the end of a block that all rows of a panel agree on.
  [[nodiscard]] int panel_wide_bytes() const {
    return (block_bytes * kPanelRows - packed_block_bytes) / (kPanelRows - 1);
  }

  // Throws Error if the row is not a whole number of blocks.
  [[nodiscard]] std::size_t row_bytes(int columns) const;

  [[nodiscard]] int packed_columns(int columns) const {
    return (columns + block_columns - 1) / block_columns * block_columns;
  }

  [[nodiscard]] std::size_t panel_bytes(int columns) const {
    return static_cast<std::size_t>(packed_columns(columns) / block_columns) * packed_block_bytes;
  }
};

std::span<const FormatInfo> format_infos();

// Throws Error for a value that is no enumerator.
const FormatInfo& format_info(Format format);

}  // namespace hostmoe::kernels
