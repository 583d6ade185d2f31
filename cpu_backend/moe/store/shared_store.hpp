// The weights of the public class Matrices, as any number of layers share them without a copy.
#pragma once

#include <memory>

#include "cpu_backend/moe/store/store.hpp"
#include "sources/row_source.hpp"

namespace hostmoe::moe {

class SharedStore final : public Store {
 public:
  // `lent` must keep alive all that it reads. `packed_by` is the StoreHost::identity of the backend that made it.
  SharedStore(std::shared_ptr<const Store> lent, std::shared_ptr<const void> packed_by)
      : Store(lent->shape), backend(std::move(packed_by)), lent_(std::move(lent)) {}

  [[nodiscard]] int least_built_panels() const override { return lent_->least_built_panels(); }

  [[nodiscard]] const std::byte* read(PanelId first, int panels, std::byte* scratch,
                                      const std::byte*& upcoming) const override {
    return lent_->read(first, panels, scratch, upcoming);
  }

  [[nodiscard]] const std::byte* unpacked_rows(PanelId first, int panels) const override {
    return lent_->unpacked_rows(first, panels);
  }

  [[nodiscard]] std::optional<kernels::LooseRows> read_scales(PanelId panel, std::byte* scratch) const override {
    return lent_->read_scales(panel, scratch);
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override { return lent_->address(panel); }

  // The split follows this backend's partitions, so no other backend can use the store.
  const std::shared_ptr<const void> backend;

 private:
  std::shared_ptr<const Store> lent_;
};

// Carries a shared store through the public Projection, whose one opaque field is a source.
class SharedRows final : public sources::RowSource {
 public:
  SharedRows(std::shared_ptr<const SharedStore> store, Format source_format, int expert_count,
             std::vector<sources::Planes> held_planes)
      : RowSource(store->shape.format->public_id().value_or(source_format), *store->shape.format, expert_count,
                  store->shape.rows, store->shape.columns),
        store_(std::move(store)),
        planes_(std::move(held_planes)) {}

  [[nodiscard]] std::vector<sources::Planes> planes() const override { return planes_; }
  [[nodiscard]] std::shared_ptr<const SharedStore> shared_store() const override { return store_; }

  const std::byte* pack(const kernels::KernelTable& /*table*/, sources::RowRun run, std::byte* panels,
                        const std::byte* upcoming) const override {
    for (int row = run.first; row < run.first + run.count; row += kernels::kPanelRows, panels += panel_bytes) {
      const std::byte* ahead = upcoming;
      const std::byte* panel = store_->read({store_->shape.partition_of(row), run.expert, row}, 1, panels, ahead);
      if (panel != panels) std::copy_n(panel, panel_bytes, panels);
    }
    return upcoming;
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return store_->address({store_->shape.partition_of(row), expert, row});
  }

 private:
  std::shared_ptr<const SharedStore> store_;
  std::vector<sources::Planes> planes_;
};

// Null unless the projection comes from Matrices.
inline std::shared_ptr<const SharedStore> shared_store_of(const Projection& projection) {
  return projection.source ? projection.source->shared_store() : nullptr;
}

}  // namespace hostmoe::moe
