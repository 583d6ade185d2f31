// The in-place layout: the weights stay in their source, and each panel is packed anew whenever a call needs it.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu_backend/moe/store/store.hpp"
#include "sources/row_source.hpp"

namespace hostmoe::moe {

class InPlaceStore final : public Store {
 public:
  InPlaceStore(StoredShape stored_shape, std::shared_ptr<const sources::RowSource> source,
               const kernels::KernelTable& table)
      : Store(std::move(stored_shape)),
        source_(std::move(source)),
        pack_(table.format(shape.format->index).pack),
        panel_bytes_(shape.panel_bytes()) {}

  // Behind the panel there is room for its rows, which a source may have to put together first.
  [[nodiscard]] std::size_t scratch_bytes() const override {
    return panel_bytes_ + kernels::kPanelRows * source_->row_size;
  }

  [[nodiscard]] const std::byte* read(PanelId panel, std::byte* scratch, const std::byte* upcoming) const override {
    const int count = std::clamp(shape.rows - panel.row, 0, kernels::kPanelRows);
    const sources::Rows rows =
        count > 0 ? source_->read(panel.expert, panel.row, count, scratch + panel_bytes_) : sources::Rows{};
    pack_(rows.data, rows.stride, count, shape.columns, scratch, upcoming);
    return scratch;
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override {
    return source_->address(panel.expert, std::min(panel.row, shape.rows - 1));
  }

  void copy_row(int expert, int row, std::byte* out) const override {
    const std::byte* found = source_->read(expert, row, 1, out).data;
    if (found != out) std::copy_n(found, source_->row_size, out);
  }

 private:
  std::shared_ptr<const sources::RowSource> source_;
  kernels::PackKernel pack_;
  std::size_t panel_bytes_;
};

}  // namespace hostmoe::moe
