// With fewer rows than the workers can share, a tile is cut into parts. Each leaves its sums here, and the last to
// arrive finishes the tile as one thread would have.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu_backend/moe/routing_plan.hpp"
#include "cpu_backend/moe/tiling.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

class HandOver {
 public:
  void reserve(int workers) {
    if (!arrivals_.empty()) return;
    sums_ = topology::Pages(workers * kBytesPerWorker);
    arrivals_ = std::vector<Arrivals>(std::size_t{kTilesPerWorker} * workers);
  }

  // Readies it for a phase, unless that has enough tiles as it is, or too many sums.
  bool begin(int tiles, int panels, int routes) {
    if (tiles >= std::ssize(arrivals_) || sizeof(Panel) * panels * routes > sums_.size()) return false;
    routes_ = routes;
    phase_ += kPhaseStep;
    return true;
  }

  void put(int panel, const RouteGroup& group, const float* sums) const {
    for (int i = 0; i < group.count; ++i) {
      std::copy_n(sums + i * kernels::kTileStride, kernels::kPanelRows, at(panel, group.first + i));
    }
  }

  void take(int panel, const RouteGroup& group, float* sums) const {
    for (int i = 0; i < group.count; ++i) {
      std::copy_n(at(panel, group.first + i), kernels::kPanelRows, sums + i * kernels::kTileStride);
    }
  }

  // Returns whether this part is the tile's last. A count from another phase, even a failed one, is taken for zero.
  bool arrive(int tile, int parts) {
    std::atomic<std::uint64_t>& count = arrivals_[tile].count;
    std::uint64_t seen = count.load();
    while (!count.compare_exchange_weak(seen, std::max(seen, phase_) + 1)) {
    }
    return std::max(seen, phase_) + 1 == phase_ + parts;
  }

  [[nodiscard]] std::size_t bytes() const { return sums_.size() + arrivals_.size() * sizeof(Arrivals); }

 private:
  using Panel = float[kernels::kPanelRows];

  // More would leave the L2 caches, and cost more than the idle workers do.
  static constexpr std::size_t kBytesPerWorker = std::size_t{256} << 10;
  static constexpr std::uint64_t kPhaseStep = kMaxChunkRoutes;  // no tile has more parts

  struct alignas(64) Arrivals {
    std::atomic<std::uint64_t> count{0};
  };

  [[nodiscard]] float* at(int panel, int route) const {
    return reinterpret_cast<Panel*>(sums_.data())[panel * routes_ + route];
  }

  topology::Pages sums_;
  std::vector<Arrivals> arrivals_;
  int routes_ = 0;
  std::uint64_t phase_ = 0;
};

}  // namespace hostmoe::moe
