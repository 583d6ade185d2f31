#include "sources/row_source.hpp"

#include <algorithm>

#include "kernels/dispatch.hpp"
#include "sources/nan_check.hpp"

namespace hostmoe::sources {
namespace {

class MemoryRows final : public RowSource {
 public:
  MemoryRows(const Projection& projection, int expert_count, int row_count, int column_count)
      : RowSource(projection.format, kernels::format_info(projection.format), expert_count, row_count, column_count),
        data_(projection.data.data()),
        row_stride_(projection.row_stride != 0 ? projection.row_stride : row_size),
        expert_stride_(projection.expert_stride != 0 ? projection.expert_stride : row_stride_ * rows) {}

  const std::byte* pack(const kernels::KernelTable& table, RowRun run, std::byte* panels,
                        const std::byte* upcoming) const override {
    upcoming = pack_rows(*this, table, {address(run.expert, run.first), row_stride_, run.count}, panels, upcoming);
    nan_check_.check(run, panels);
    return upcoming;
  }

  [[nodiscard]] bool is_checked(RowRun run) const override { return nan_check_.has_passed(run); }

  [[nodiscard]] std::vector<std::byte> read(RowRun run) const override {
    std::vector<std::byte> out(run.count * row_size);
    for (int row = 0; row < run.count; ++row)
      std::copy_n(address(run.expert, run.first + row), row_size, &out[row * row_size]);
    return out;
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return data_ + expert * expert_stride_ + row * row_stride_;
  }

  [[nodiscard]] std::optional<PlainRow> plain_row(int expert, int row) const override {
    return PlainRow{address(expert, row)};
  }

  [[nodiscard]] Extents extents(int expert) const override {
    return {std::span(address(expert, 0), address(expert, rows - 1) + row_size)};
  }

 private:
  const std::byte* data_;
  std::size_t row_stride_;
  std::size_t expert_stride_;
  NanCheck nan_check_{*this};
};

}  // namespace

const std::byte* pack_rows(const RowSource& source, const kernels::KernelTable& table, Rows rows, std::byte* panels,
                           const std::byte* upcoming) {
  const kernels::PackKernel pack = table.format(source.format.index).pack;
  const std::size_t span = kernels::kPanelRows * rows.stride;
  const kernels::Upcoming last = share_of_packer(upcoming, span, source.panel_bytes);
  for (; rows.count > kernels::kPanelRows; rows.count -= kernels::kPanelRows, rows.first += span) {
    pack(rows.first, rows.stride, kernels::kPanelRows, source.columns, panels, {rows.first + span, last.bytes});
    panels += source.panel_bytes;
  }
  pack(rows.first, rows.stride, rows.count, source.columns, panels, last);
  return last.end();
}

std::shared_ptr<const RowSource> rows_of(const Projection& projection, int experts, int rows, int columns) {
  return projection.source ? projection.source : std::make_shared<MemoryRows>(projection, experts, rows, columns);
}

}  // namespace hostmoe::sources

std::vector<std::byte> hostmoe::detail::RowSource::read(sources::RowRun run) const {
  using kernels::kPanelRows;
  const kernels::KernelTable& portable = *kernels::built_tables().front();
  std::vector<std::byte> panel(panel_bytes);
  std::vector<std::byte> out(run.count * row_size);
  const int end = run.first + run.count;
  for (int first = run.first / kPanelRows * kPanelRows; first < end; first += kPanelRows) {
    pack(portable, {run.expert, first, std::min(kPanelRows, rows - first)}, panel.data(), panel.data());
    for (int row = std::max(first, run.first); row < std::min(first + kPanelRows, end); ++row) {
      format.unpack_row(panel.data(), row - first, columns, &out[(row - run.first) * row_size]);
    }
  }
  return out;
}
