// Where the fragments of a tile meet. Each leaves its sums here, and the last to arrive finishes the tile just as one
// thread would have, so the bits are the same.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu_backend/moe/schedule/cut.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

class FragmentSums {
 public:
  // The schedule cuts a phase into fragments only if it stays within these sizes.
  void reserve(int workers) {
    if (!arrivals_.empty()) return;
    sums_ = topology::Pages(workers * kFragmentBytesPerWorker);
    arrivals_ = std::vector<Arrivals>(std::size_t{kTilesPerWorker} * workers);
  }

  void begin_phase(int routes) {
    routes_ = routes;
    phase_start_ += kMostFragments;
  }

  // Both move one panel's sums for each of the group's routes. `panel` is any number that is unique within the phase.
  void put(int panel, const RouteGroup& group, const float* sums) const {
    for (int i = 0; i < group.count; ++i) {
      std::copy_n(sums + i * kernels::kSumsStride, kernels::kPanelRows, at(panel, group.first + i));
    }
  }

  void take(int panel, const RouteGroup& group, float* sums) const {
    for (int i = 0; i < group.count; ++i) {
      std::copy_n(at(panel, group.first + i), kernels::kPanelRows, sums + i * kernels::kSumsStride);
    }
  }

  // Returns whether this fragment is the last of its tile. Clearing the counters for each phase would be serial work,
  // so instead each phase counts on from a higher start, and a count below that start is taken for zero.
  bool arrive(int whole_tile, int fragments) {
    std::atomic<std::uint64_t>& count = arrivals_[whole_tile].count;
    std::uint64_t seen = count.load();
    while (!count.compare_exchange_weak(seen, std::max(seen, phase_start_) + 1)) {
    }
    return std::max(seen, phase_start_) + 1 == phase_start_ + fragments;
  }

  [[nodiscard]] std::size_t bytes() const { return sums_.size() + arrivals_.size() * sizeof(Arrivals); }

 private:
  using PanelSums = float[kernels::kPanelRows];

  static constexpr std::uint64_t kMostFragments = kMaxChunkRoutes;  // A fragment of down has at least one route.

  struct alignas(kCacheLineBytes) Arrivals {
    std::atomic<std::uint64_t> count{0};
  };

  [[nodiscard]] float* at(int panel, int route) const {
    return reinterpret_cast<PanelSums*>(sums_.data())[panel * routes_ + route];
  }

  topology::Pages sums_;
  std::vector<Arrivals> arrivals_;
  int routes_ = 0;
  std::uint64_t phase_start_ = 0;
};

}  // namespace hostmoe::moe
