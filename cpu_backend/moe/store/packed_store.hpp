// The packed and the widened layout: a copy of the weights as panels, with each partition's rows on its own node. The
// two differ only in the format that the load writes.
#pragma once

#include <vector>

#include "cpu_backend/moe/store/residency.hpp"
#include "cpu_backend/moe/store/store.hpp"

namespace hostmoe::moe {

class PackedStore final : public Store {
 public:
  // The bytes that one expert takes in a partition.
  static std::size_t expert_bytes(const StoredShape& shape, int partition) {
    return shape.panel_bytes() * (shape.split[partition].count / kernels::kPanelRows);
  }

  // `memory` has, for each partition, zeroed room for the experts that are held. The store owns neither it nor the
  // residency.
  PackedStore(StoredShape stored_shape, const Residency& residency, std::vector<std::byte*> memory)
      : Store(std::move(stored_shape)),
        residency_(residency),
        memory_(std::move(memory)),
        panel_bytes_(shape.panel_bytes()) {}

  // The load writes through this.
  [[nodiscard]] std::byte* locate(PanelId panel) const {
    const topology::RowRange rows = shape.split[panel.partition];
    const std::size_t rows_before =
        std::size_t{1} * residency_.place(panel.expert) * rows.count + panel.row - rows.first;
    return memory_[panel.partition] + rows_before / kernels::kPanelRows * panel_bytes_;
  }

  [[nodiscard]] int least_built_panels() const override { return 0; }

  [[nodiscard]] const std::byte* read(PanelId first, int /*panels*/, std::byte* /*scratch*/,
                                      const std::byte*& /*upcoming*/) const override {
    return locate(first);
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override { return locate(panel); }

 private:
  const Residency& residency_;
  std::vector<std::byte*> memory_;
  std::size_t panel_bytes_;
};

}  // namespace hostmoe::moe
