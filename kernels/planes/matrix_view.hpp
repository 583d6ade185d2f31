// Where one expert's matrix lies in memory that we do not own, and how to pack it from there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/planes/encodings.hpp"

namespace hostmoe::kernels {

// A two-dimensional tensor, perhaps transposed.
struct Plane {
  std::span<const std::byte> bytes{};
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;
  std::size_t first_row = 0;  // If the bytes are a copy of only some rows, they begin with this one.

  [[nodiscard]] const std::byte* at(std::size_t row, std::size_t column) const {
    return bytes.data() + (row - first_row) * row_stride + column * column_stride;
  }
};

// The rows first, first + step and so on of some planes.
struct RowSelection {
  int count = 0;
  int first = 0;
  int step = 1;

  // Gate's (0) or up's (1) share of a tensor that holds both.
  static RowSelection half(int which, int merged_rows, bool interleaved) {
    const int count = merged_rows / 2;
    return interleaved ? RowSelection{count, which, 2} : RowSelection{count, which * count};
  }

  [[nodiscard]] int operator[](int index) const { return first + index * step; }
};

// The functions here count rows within the selection, and those that pack must be given a row that begins a panel.
struct MatrixView {
  Encoding encoding{};
  RowSelection rows{};
  int columns = 0;
  Plane codes{};          // If the matrix is in blocks, these are the blocks.
  int element_bytes = 1;  // So many bytes of codes stay together if they are transposed.
  Plane scales{};

  // Each element is a 32-bit word with the zero points of several rows. Some checkpoints store them less one, and the
  // addend undoes that. It is added to each word; if zero points cross the ends of words, its lowest bit goes to each.
  Plane zero_points{};
  std::uint32_t zero_point_addend = 0;

  // The scales in a row. A config may state any size of a group, so rounding up by an addition could overflow.
  [[nodiscard]] int groups() const { return (columns - 1) / encoding.group_columns + 1; }

  // If it is, each cache line has a part of many rows, so many rows should be packed at once.
  [[nodiscard]] bool is_transposed() const {
    return encoding.is_awq || codes.column_stride != static_cast<std::size_t>(element_bytes);
  }

  // Whether each row is a series of the format's blocks, which packing only has to interleave.
  [[nodiscard]] bool has_rows_of_blocks() const {
    return !encoding.has_planes() && encoding.pack_codes == nullptr && !is_transposed();
  }

  [[nodiscard]] std::size_t row_stride() const { return codes.row_stride * rows.step; }
  [[nodiscard]] const std::byte* codes_of(int row) const {
    return codes.at(encoding.is_awq ? rows[row] / kAwqRows : rows[row], 0);
  }
  [[nodiscard]] const std::byte* scales_of(int row) const { return scales.at(rows[row] / encoding.group_rows, 0); }

  // The encoding of a matrix that has only the selected rows, whose groups of rows may be smaller.
  [[nodiscard]] Encoding selected_encoding() const;

  // Writes so many rows as panels. `upcoming` is where the thread will read next. This prefetches the start of that,
  // and returns where the kernel that follows should go on prefetching.
  const std::byte* pack(const KernelTable& table, int first_row, int count, std::byte* panels,
                        const std::byte* upcoming) const;

  // Packs only the scales of one whole panel, for a kernel that reads 4-bit codes where they lie, and says where that
  // is. It returns nothing if these codes cannot be used as they are.
  [[nodiscard]] std::optional<LooseRows> pack_scales(const KernelTable& table, int first_row, std::byte* panel) const;
};

}  // namespace hostmoe::kernels
