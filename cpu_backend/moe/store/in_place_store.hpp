// The in-place layout: the weights stay in their source, and are packed anew whenever a call needs them.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>

#include "cpu_backend/moe/store/store.hpp"
#include "kernels/rounding.hpp"
#include "sources/row_source.hpp"

namespace hostmoe::moe {

class InPlaceStore final : public Store {
 public:
  InPlaceStore(StoredShape stored_shape, std::shared_ptr<const sources::RowSource> source,
               const kernels::KernelTable& table)
      : Store(std::move(stored_shape)), source_(std::move(source)), table_(table) {}

  // The longer the runs that a transposed matrix is read in, the faster, even when the panels then overflow L2.
  [[nodiscard]] int least_built_panels() const override {
    constexpr std::size_t kMostBytes = std::size_t{1} << 20;  // Every thread needs so much scratch memory.
    constexpr std::size_t kBandPanels = kernels::kMaxTileRows / kernels::kPanelRows;
    if (!source_->is_transposed()) return 1;
    return static_cast<int>(std::bit_floor(std::clamp<std::size_t>(kMostBytes / source_->panel_bytes, 2, kBandPanels)));
  }

  [[nodiscard]] const std::byte* read(PanelId first, int panels, std::byte* scratch,
                                      const std::byte*& upcoming) const override {
    using kernels::kPanelRows;
    const int count = std::clamp(shape.rows - first.row, 0, panels * kPanelRows);
    if (count > 0) upcoming = source_->pack(table_, {first.expert, first.row, count}, scratch, upcoming);
    std::fill(scratch + divide_up(count, kPanelRows) * source_->panel_bytes, scratch + panels * source_->panel_bytes,
              std::byte{});
    return scratch;
  }

  [[nodiscard]] const std::byte* unpacked_rows(PanelId first, int panels) const override {
    using kernels::kPanelRows;
    if (first.row + panels * kPanelRows > shape.rows || source_->panel_bytes != kPanelRows * source_->row_size)
      return nullptr;
    const std::optional<sources::PlainRow> row = source_->plain_row(first.expert, first.row);
    if (!row || row->scales != nullptr) return nullptr;
    if (!source_->is_checked({first.expert, first.row, panels * kPanelRows})) return nullptr;
    return source_->address(first.expert, first.row + 1) == row->codes + source_->row_size ? row->codes : nullptr;
  }

  [[nodiscard]] std::optional<kernels::LooseRows> read_scales(PanelId panel, std::byte* scratch) const override {
    if (panel.row + kernels::kPanelRows > shape.rows) return {};
    return source_->pack_scales(table_, panel.expert, panel.row, scratch);
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override {
    return source_->address(panel.expert, std::min(panel.row, shape.rows - 1));
  }

 private:
  std::shared_ptr<const sources::RowSource> source_;
  const kernels::KernelTable& table_;
};

}  // namespace hostmoe::moe
