#include "sources/nan_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "hostmoe/error.hpp"
#include "kernels/formats/nvfp4.hpp"
#include "kernels/rounding.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::sources {
namespace {

int fp8_bytes_of(Format format, bool has_separate_scales) {
  if (format == Format::fp8 || format == Format::mxfp8) return kernels::kSliceColumns;
  return format == Format::nvfp4 && has_separate_scales ? kernels::Nvfp4Format::kCodesAt : 0;
}

bool has_nan(const std::byte* panel, std::size_t panel_bytes, std::size_t block_bytes, int fp8_bytes) {
  using kernels::Bytes16;
  Bytes16 largest{};
  for (std::size_t block = 0; block < panel_bytes; block += block_bytes) {
    for (int at = 0; at < fp8_bytes * kernels::kPanelRows; at += sizeof(Bytes16)) {
      const Bytes16 magnitudes = kernels::load<Bytes16>(panel + block + at) & 0x7F;
      largest = largest > magnitudes ? largest : magnitudes;
    }
  }
  return std::ranges::max(kernels::bits_as<std::array<std::uint8_t, sizeof(Bytes16)>>(largest)) == 0x7F;
}

}  // namespace

NanCheck::NanCheck(const RowSource& source, bool has_separate_scales)
    : source_(source),
      fp8_bytes_(fp8_bytes_of(source.nominal_format, has_separate_scales)),
      panels_in_matrix_(divide_up(source.rows, kernels::kPanelRows)),
      is_checked_(fp8_bytes_ > 0 ? source.experts * panels_in_matrix_ : 0) {}

bool NanCheck::has_passed(RowRun run) const {
  if (is_checked_.empty()) return true;
  const std::atomic<bool>* first = &is_checked_[run.expert * panels_in_matrix_ + run.first / kernels::kPanelRows];
  return std::all_of(first, first + divide_up(run.count, kernels::kPanelRows),
                     [](const std::atomic<bool>& flag) { return flag.load(std::memory_order_relaxed); });
}

void NanCheck::check_new_panels(RowRun run, const std::byte* panels) const {
  using kernels::kPanelRows;
  for (int row = run.first; row < run.first + run.count; row += kPanelRows, panels += source_.panel_bytes) {
    std::atomic<bool>& is_checked = is_checked_[run.expert * panels_in_matrix_ + row / kPanelRows];
    if (is_checked.load(std::memory_order_relaxed)) continue;
    if (has_nan(panels, source_.panel_bytes, source_.format.packed_block_bytes, fp8_bytes_)) {
      throw Error(
          source_.owns_bytes() ? ErrorKind::bad_file : ErrorKind::invalid_argument,
          fmt::format("expert {} has an FP8 value that is NaN, in rows {} to {} of a [{}, {}] matrix", run.expert, row,
                      std::min(row + kPanelRows, source_.rows) - 1, source_.rows, source_.columns));
    }
    is_checked.store(true, std::memory_order_relaxed);
  }
}

}  // namespace hostmoe::sources
