// The packed and the widened layout: a copy of the weights as panels, with each partition's rows on its own node. The
// two differ only in the format that the load writes.
#pragma once

#include <vector>

#include "cpu_backend/moe/store/residency.hpp"
#include "cpu_backend/moe/store/store.hpp"
#include "kernels/rounding.hpp"

namespace hostmoe::moe {

class PackedStore final : public Store {
 public:
  // The bytes that one expert takes in a partition. What follows starts on a cache line of its own.
  static std::size_t expert_bytes(const StoredShape& shape, int partition) {
    return round_up(shape.panel_bytes() * (shape.split[partition].count / kernels::kPanelRows), kCacheLineBytes);
  }

  // Where the store's rows are in one partition. The memory is zeroed.
  struct Room {
    std::byte* first;    // This is for the expert in the first place.
    std::size_t stride;  // The other projections lie in between.
  };

  // The store owns neither the memory nor the residency.
  PackedStore(StoredShape stored_shape, const Residency& residency, std::vector<Room> rooms)
      : Store(std::move(stored_shape)),
        residency_(residency),
        rooms_(std::move(rooms)),
        panel_bytes_(shape.panel_bytes()) {}

  // The load writes through this.
  [[nodiscard]] std::byte* locate(PanelId panel) const {
    const Room& room = rooms_[panel.partition];
    const std::size_t panels_before = (panel.row - shape.split[panel.partition].first) / kernels::kPanelRows;
    return room.first + residency_.place(panel.expert) * room.stride + panels_before * panel_bytes_;
  }

  [[nodiscard]] int least_built_panels() const override { return 0; }

  [[nodiscard]] const std::byte* read(PanelId first, int /*panels*/, std::byte* /*scratch*/,
                                      const std::byte*& /*upcoming*/) const override {
    return locate(first);
  }

  [[nodiscard]] const std::byte* address(PanelId panel) const override { return locate(panel); }

 private:
  const Residency& residency_;
  std::vector<Room> rooms_;
  std::size_t panel_bytes_;
};

}  // namespace hostmoe::moe
