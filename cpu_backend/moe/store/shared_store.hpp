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

  [[nodiscard]] std::size_t scratch_bytes() const override { return lent_->scratch_bytes(); }

  [[nodiscard]] const std::byte* read(PanelId panel, std::byte* scratch, const std::byte* upcoming) const override {
    return lent_->read(panel, scratch, upcoming);
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override { return lent_->address(panel); }
  void copy_row(int expert, int row, std::byte* out) const override { lent_->copy_row(expert, row, out); }

  // The split follows this backend's partitions, so no other backend can use the store.
  const std::shared_ptr<const void> backend;

 private:
  std::shared_ptr<const Store> lent_;
};

// Carries a shared store through the public Projection, whose one opaque field is a source.
class SharedRows final : public sources::RowSource {
 public:
  SharedRows(std::shared_ptr<const SharedStore> store, Format source_format, int expert_count)
      : RowSource(store->shape.format->public_id().value_or(source_format), *store->shape.format, expert_count,
                  store->shape.rows, store->shape.columns),
        store_(std::move(store)) {}

  [[nodiscard]] std::shared_ptr<const SharedStore> shared_store() const override { return store_; }

  [[nodiscard]] sources::Rows read(int expert, int first_row, int count, std::byte* buffer) const override {
    for (int row = 0; row < count; ++row) store_->copy_row(expert, first_row + row, buffer + row * row_size);
    return {buffer, row_size};
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return store_->address({store_->shape.partition_of(row), expert, row});
  }

 private:
  std::shared_ptr<const SharedStore> store_;
};

// Null unless the projection comes from Matrices.
inline std::shared_ptr<const SharedStore> shared_store_of(const Projection& projection) {
  return projection.source ? projection.source->shared_store() : nullptr;
}

}  // namespace hostmoe::moe
