#include "sources/source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/rounding.hpp"
#include "hostmoe/error.hpp"
#include "io/fault_guard.hpp"
#include "kernels/dispatch.hpp"

namespace hostmoe {
namespace {

using kernels::kPanelRows;

// Makes the plane a view of a copy. If its rows lie one after another, only those from `first` to before `end` are
// copied. Otherwise it is a single row or column, or a small plane of scales, and is copied whole.
void copy_rows(kernels::Plane& plane, const io::Mapping* mapping, std::size_t first, std::size_t end,
               std::vector<std::byte>& copy) {
  if (plane.bytes.empty() || mapping == nullptr) return;
  if (plane.row_stride > plane.column_stride) {
    plane.bytes = plane.bytes.subspan(first * plane.row_stride, (end - first) * plane.row_stride);
    plane.first_row = first;
  }
  if (copy.size() < plane.bytes.size()) copy.resize(plane.bytes.size());
  mapping->copy(plane.bytes, copy.data());
  plane.bytes = std::span(copy).first(plane.bytes.size());
}

}  // namespace

detail::Source::Source(std::vector<sources::SourceMatrix> matrices, std::optional<sources::SourceCheckpoint> from)
    : nominal_format(matrices[0].view.encoding.recipe.format),
      format(*matrices[0].view.encoding.blocks),
      experts(static_cast<int>(matrices.size())),
      rows(matrices[0].view.rows.count),
      columns(matrices[0].view.columns),
      row_size(format.row_bytes(columns)),
      panel_bytes(format.panel_bytes(columns)),
      checkpoint(std::move(from)),
      matrices_(std::move(matrices)),
      nan_check_(matrices_[0].view, experts) {}

std::shared_ptr<const detail::Source> detail::Source::mapped(std::span<const int> map) const {
  std::vector<sources::SourceMatrix> chosen;
  for (const int expert : map) chosen.push_back(matrices_[expert]);
  return std::make_shared<Source>(std::move(chosen), checkpoint);
}

const std::byte* detail::Source::pack(const kernels::KernelTable& table, sources::RowSpan span, std::byte* panels,
                                      const std::byte* upcoming) const {
  upcoming = view(span.expert).pack(table, span.first, span.count, panels, upcoming);
  refuse_nan(span, panels);
  return upcoming;
}

// Having the system copy a file's bytes is what spares a load the SIGBUS. But some rows of a transposed matrix are a
// few bytes in every column, and copying those would take longer than all the rest of the load. So they are read
// through the mapping, under a guard.
void detail::Source::load(const kernels::KernelTable& table, sources::RowSpan span, std::byte* panels,
                          sources::LoadBuffers& buffers) const {
  kernels::MatrixView matrix = view(span.expert);
  const std::byte* upcoming = checkpoint ? panels : matrix.codes_of(std::min(span.first + span.count, rows - 1));
  if (checkpoint && matrix.is_transposed()) {
    io::FaultGuard::arm();
  } else {
    constexpr int kWordBits = 32;
    const auto& [codes, scales, zero_points] = extents(span.expert);
    const int first = matrix.rows[span.first];
    const int end = matrix.rows[span.first + span.count - 1] + 1;
    const int group_rows = matrix.encoding.group_rows;
    const int bits = matrix.encoding.bits;
    copy_rows(matrix.codes, codes.mapping, first, end, buffers[0]);
    copy_rows(matrix.scales, scales.mapping, first / group_rows, (end - 1) / group_rows + 1, buffers[1]);
    copy_rows(matrix.zero_points, zero_points.mapping, first * bits / kWordBits, divide_up(end * bits, kWordBits),
              buffers[2]);
  }
  matrix.pack(table, span.first, span.count, panels, upcoming);
  refuse_nan(span, panels);
}

void detail::Source::refuse_nan(sources::RowSpan span, const std::byte* panels) const {
  const std::optional<int> row = nan_check_.find_nan(span.expert, span.first, span.count, panels);
  if (!row) return;
  throw Error(checkpoint ? ErrorKind::bad_file : ErrorKind::invalid_argument,
              fmt::format("expert {} has an FP8 value that is NaN, in rows {} to {} of a [{}, {}] matrix",
                          matrices_[span.expert].expert, *row, std::min(*row + kPanelRows, rows) - 1, rows, columns));
}

// Rows that are in blocks already are copied, so that the reference layer does not depend on the packers.
std::vector<std::byte> detail::Source::read(int expert) const {
  std::vector<std::byte> panel(panel_bytes);
  std::vector<std::byte> out(rows * row_size);
  for (int row = 0; row < rows; ++row) {
    if (view(expert).has_rows_of_blocks()) {
      std::copy_n(view(expert).codes_of(row), row_size, &out[row * row_size]);
      continue;
    }
    if (row % kPanelRows == 0) {
      pack(*kernels::built_tables().front(), {expert, row, std::min(kPanelRows, rows - row)}, panel.data(),
           panel.data());
    }
    format.unpack_row(panel.data(), row % kPanelRows, columns, &out[row * row_size]);
  }
  return out;
}

void detail::Source::release(int expert) const {
  for (const sources::Extent& extent : extents(expert)) extent.release();
}

std::shared_ptr<const sources::Source> sources::source_of(const Projection& projection, int experts, int rows,
                                                          int columns) {
  if (projection.source.rows) return projection.source.rows;
  kernels::MatrixView view{kernels::block_encoding(projection.format), {rows}, columns};
  const std::size_t row_size = view.encoding.blocks->row_bytes(columns);
  const std::size_t row_stride = projection.row_stride != 0 ? projection.row_stride : row_size;
  const std::size_t expert_stride = projection.expert_stride != 0 ? projection.expert_stride : row_stride * rows;
  std::vector<SourceMatrix> matrices;
  matrices.reserve(experts);
  for (int expert = 0; expert < experts; ++expert) {
    view.codes = {{projection.data.data() + expert * expert_stride, (rows - 1) * row_stride + row_size}, row_stride, 1};
    matrices.push_back({view, {{{view.codes.bytes}}}, expert});
  }
  return std::make_shared<Source>(std::move(matrices), std::nullopt);
}

}  // namespace hostmoe
