// Where one expert's matrix lies in a checkpoint, and how its codes, scales and zero points belong together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/dense_codes.hpp"
#include "kernels/registry.hpp"
#include "sources/planes.hpp"

namespace hostmoe::checkpoint {

// A two-dimensional tensor, perhaps transposed.
struct Plane {
  std::span<const std::byte> bytes{};
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;
  std::size_t first_row = 0;  // A copy of some rows begins with this one.

  [[nodiscard]] const std::byte* at(std::size_t row, std::size_t column) const {
    return bytes.data() + (row - first_row) * row_stride + column * column_stride;
  }
};

using sources::ScaleType;

float read_scale(const std::byte* from, ScaleType type);
std::vector<float> read_floats(std::span<const std::byte> bytes, ScaleType type);

struct StoredMatrix;

// Up to a panel of a matrix's rows: first, first + step and so on.
struct PanelRows {
  int first;
  int step;
  int count;
};

enum class Codes { untouched, changed };

// Writes the scales and zero points into a packed panel. After Codes::changed, the panel is good only if its codes were
// there beforehand.
using ScalesWriter = Codes (*)(const kernels::KernelTable& table, const StoredMatrix& matrix, PanelRows rows,
                               std::byte* panel);

// A way of storing weights, and the format that holds them without loss.
struct Encoding {
  Format format = Format::f32;  // what users are told
  const kernels::FormatInfo* blocks = nullptr;
  int bits = 0;      // of a code; unused for a block format that is not transposed
  int codes_at = 0;  // in a block
  kernels::Recoding recoding = kernels::Recoding::none;
  ScalesWriter write_scales = nullptr;  // null if the codes are the blocks already
  CodesPacker pack_codes = nullptr;     // null if the kernels' packers can do it
};

struct StoredMatrix {
  Encoding encoding{};
  int rows = 0;
  int columns = 0;
  Plane codes{};
  int element_bytes = 1;    // of `codes`: what stays together if they are transposed
  int rows_in_element = 1;  // AWQ has 8, and the plane has a row for each so many.

  Plane scales{};  // one for each block
  ScaleType scale_type = ScaleType::f32;
  int block_rows = 1;
  int block_columns = 0;

  Plane zero_points{};  // words with those of several rows, for each block; without them, the middle code
  std::uint32_t zero_point_addend = 0;  // to each word; if they cross the ends of words, its lowest bit to each

  std::vector<float> product_scales{};  // none, one, or one for each row
  std::vector<float> bias{};

  // The scales in a row. A config may state any size of a block, so rounding up by an addition could overflow.
  [[nodiscard]] int groups() const { return (columns - 1) / block_columns + 1; }

  // Whether both can be experts of one projection.
  [[nodiscard]] bool agrees_with(const StoredMatrix& other) const {
    return encoding.blocks == other.encoding.blocks && rows == other.rows && columns == other.columns &&
           product_scales.size() == other.product_scales.size() && bias.size() == other.bias.size();
  }
};

}  // namespace hostmoe::checkpoint
