#include "sources/nan_check.hpp"

#include <algorithm>
#include <array>

#include "base/rounding.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::sources {

using kernels::kPanelRows;

// NVFP4's scales are FP8 too. GGUF's blocks of it define that code as 0, and their encoding names no type of scale.
NanCheck::NanCheck(const kernels::MatrixView& matrix, int experts)
    : block_bytes_(matrix.encoding.blocks->packed_block_bytes),
      panel_bytes_(matrix.encoding.blocks->panel_bytes(matrix.columns)),
      panels_in_matrix_(divide_up(matrix.rows.count, kPanelRows)) {
  const kernels::Encoding& encoding = matrix.encoding;
  if (encoding.code_type == kernels::CodeType::e4m3) {
    fp8_bytes_ = encoding.blocks->block_columns;
    fp8_at_ = encoding.recipe.codes_at;
  } else if (encoding.held_scale_type() == kernels::ScaleType::e4m3) {
    fp8_bytes_ = divide_up(encoding.blocks->block_columns, encoding.group_columns);
    fp8_at_ = encoding.recipe.scale_at;
  }
  if (fp8_bytes_ > 0) has_passed_ = std::vector<std::atomic<bool>>(experts * panels_in_matrix_);
}

bool NanCheck::has_nan(const std::byte* panel) const {
  using kernels::Bytes16;
  Bytes16 largest{};
  for (std::size_t block = std::size_t{kPanelRows} * fp8_at_; block < panel_bytes_; block += block_bytes_) {
    for (int at = 0; at < fp8_bytes_ * kPanelRows; at += sizeof(Bytes16)) {
      const Bytes16 magnitudes = kernels::load<Bytes16>(panel + block + at) & 0x7F;
      largest = largest > magnitudes ? largest : magnitudes;
    }
  }
  return std::ranges::max(kernels::bits_as<std::array<std::uint8_t, sizeof(Bytes16)>>(largest)) == 0x7F;
}

bool NanCheck::has_passed(int expert, int first_row, int rows) const {
  if (fp8_bytes_ == 0) return true;
  const std::atomic<bool>* first = &has_passed_[expert * panels_in_matrix_ + first_row / kPanelRows];
  return std::all_of(first, first + divide_up(rows, kPanelRows),
                     [](const std::atomic<bool>& flag) { return flag.load(std::memory_order_relaxed); });
}

std::optional<int> NanCheck::find_nan(int expert, int first_row, int rows, const std::byte* panels) const {
  for (int row = first_row; row < first_row + rows; row += kPanelRows, panels += panel_bytes_) {
    if (has_passed(expert, row, 1)) continue;
    if (has_nan(panels)) return row;
    has_passed_[expert * panels_in_matrix_ + row / kPanelRows].store(true, std::memory_order_relaxed);
  }
  return std::nullopt;
}

}  // namespace hostmoe::sources
