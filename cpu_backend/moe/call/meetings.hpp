// Tells the last of several threads that the others are done. They leave their sums in the workspace, and the last
// finishes the work just as one thread would have, so the bits are the same and nobody waits.
#pragma once

#include <atomic>
#include <vector>

#include "base/rounding.hpp"

namespace hostmoe::moe {

class Meetings {
 public:
  void reserve(std::size_t meetings) {
    if (arrivals_.size() < meetings) arrivals_ = std::vector<Arrivals>(meetings);
  }

  // Adds this thread's parts, and returns whether all `expected` are there now. The last clears the count, since doing
  // that for all between two phases would be serial work.
  bool arrive(int meeting, int parts, int expected) {
    std::atomic<int>& count = arrivals_[meeting].count;
    if (count.fetch_add(parts) + parts != expected) return false;
    count.store(0, std::memory_order_relaxed);
    return true;
  }

  // A call that fails must call this, since some meetings will then never be complete.
  void clear() {
    for (Arrivals& arrivals : arrivals_) arrivals.count.store(0, std::memory_order_relaxed);
  }

  static std::size_t bytes_for(std::size_t meetings) { return meetings * sizeof(Arrivals); }
  [[nodiscard]] std::size_t bytes() const { return bytes_for(arrivals_.size()); }

 private:
  struct alignas(kCacheLineBytes) Arrivals {
    std::atomic<int> count{0};
  };

  std::vector<Arrivals> arrivals_;
};

}  // namespace hostmoe::moe
