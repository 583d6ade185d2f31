// Tells the last of several threads that the others are done. They leave their sums in the workspace, and the last
// finishes the job just as one thread would have, so the bits are the same and nobody waits.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/rounding.hpp"

namespace hostmoe::moe {

class Meetings {
 public:
  void reserve(std::size_t meetings) {
    if (arrivals_.size() < meetings) arrivals_ = std::vector<Arrivals>(meetings);
  }

  // Adds this thread's parts, and returns whether all `expected` are there now. `round` must be higher in each phase
  // than in all earlier ones. A count from an earlier round is taken for zero, since clearing the counters would be
  // serial work, and a call that fails leaves some of them incomplete.
  bool arrive(std::uint64_t round, int meeting, int parts, int expected) {
    const std::uint64_t start = round * kMostParts;
    std::atomic<std::uint64_t>& count = arrivals_[meeting].count;
    std::uint64_t seen = 0;  // A failed exchange reads the count and gets the line for writing, in one miss.
    while (!count.compare_exchange_weak(seen, std::max(seen, start) + parts)) {
    }
    return std::max(seen, start) + parts == start + expected;
  }

  [[nodiscard]] std::size_t bytes() const { return arrivals_.size() * sizeof(Arrivals); }

  static constexpr int kMostParts = 1 << 13;

 private:
  struct alignas(kCacheLineBytes) Arrivals {
    std::atomic<std::uint64_t> count{0};
  };

  std::vector<Arrivals> arrivals_;
};

}  // namespace hostmoe::moe
