#include "kernels/planes/matrix_view.hpp"

#include <algorithm>
#include <numeric>

#include "base/rounding.hpp"

namespace hostmoe::kernels {
namespace {

// The scales then arrive while the codes are packed.
void request_scales(const MatrixView& matrix, int first_row, int count) {
  const Plane& scales = matrix.scales;
  const int first = matrix.rows[first_row] / matrix.encoding.group_rows;
  const int last = matrix.rows[first_row + count - 1] / matrix.encoding.group_rows;
  const int groups = matrix.groups();
  const int adjacent_groups = scales.row_stride > scales.column_stride ? groups : 1;
  for (int group = 0; group < groups; group += adjacent_groups) {
    const std::byte* start = scales.at(first, group);
    const std::size_t bytes = scales.at(last, group + adjacent_groups - 1) - start;
    for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) __builtin_prefetch(start + at);
    __builtin_prefetch(start + bytes);
  }
}

}  // namespace

Encoding MatrixView::selected_encoding() const {
  Encoding selected = encoding;
  selected.group_rows =
      rows.step == 1 ? std::gcd(encoding.group_rows, rows.first) : divide_up(encoding.group_rows, rows.step);
  return selected;
}

const std::byte* MatrixView::pack(const KernelTable& table, int first_row, int count, std::byte* panels,
                                  const std::byte* upcoming) const {
  const FormatInfo& format = *encoding.blocks;
  const std::size_t panel_bytes = format.panel_bytes(columns);
  const std::size_t stride = row_stride();
  const bool transposed = is_transposed();

  // While it packs a panel, it prefetches as much of the next one as the kernel will not.
  const std::size_t span = kPanelRows * stride;
  const std::size_t requested = span - std::min(span, cached_prefetch_bytes(panel_bytes));
  const int at_once = transposed ? count : kPanelRows;
  for (int done = 0; done < count; done += at_once, panels += panel_bytes) {
    const int row = first_row + done;
    const int now = std::min(at_once, count - done);
    const Upcoming next{done + now < count ? codes_of(row + now) : upcoming, requested};
    if (has_rows_of_blocks()) {
      table.format(format.index).pack(codes_of(row), stride, now, columns, panels, next);
      continue;
    }
    if (encoding.has_planes()) request_scales(*this, row, now);
    const LooseCodes loose{.first = codes_of(row),
                           .row_stride = stride,
                           .element_stride = codes.column_stride,
                           .element_bytes = element_bytes,
                           .rows = now,
                           .row_bytes = columns * encoding.bits / 8,
                           .block_bytes = format.block_columns * encoding.bits / 8,
                           .field_width = format.code_width,
                           .recoding = encoding.recoding,
                           .packed_block_bytes = static_cast<std::size_t>(format.packed_block_bytes),
                           .panel_bytes = panel_bytes};
    const CodesPacker pack_codes = encoding.pack_codes != nullptr ? encoding.pack_codes : table.pack_codes;
    pack_codes(loose, panels + encoding.recipe.codes_at * kPanelRows, next);
    for (int i = 0; encoding.has_planes() && i < now; i += kPanelRows) {
      encoding.pack_scales(table, *this, {std::min(kPanelRows, now - i), rows[row + i], rows.step},
                           panels + i / kPanelRows * panel_bytes);
    }
  }
  // A kernel's prefetching cannot follow a transposed matrix, so it is given memory that is in the cache already.
  return transposed ? panels - panel_bytes : Upcoming{upcoming, requested}.end();
}

std::optional<LooseRows> MatrixView::pack_scales(const KernelTable& table, int first_row, std::byte* panel) const {
  if (encoding.pack_scales(table, *this, {kPanelRows, rows[first_row], rows.step}, panel) == Codes::changed) return {};
  LooseRows loose{codes_of(first_row), row_stride()};
  // The thread most likely reads the next panel next.
  if (const int next = first_row + kPanelRows; next < rows.count && scales.row_stride >= scales.column_stride)
    loose.upcoming_scales = {scales_of(next), kPanelRows * rows.step * scales.row_stride};
  return loose;
}

}  // namespace hostmoe::kernels
