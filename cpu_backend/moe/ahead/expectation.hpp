#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "cpu_backend/moe/schedule/zones.hpp"

namespace hostmoe::moe::ahead {

// The experts that a layer's next call will probably use, the likeliest first.
class Expectation {
 public:
  static constexpr int kMostExperts = kMostZonedRoutes;

  // An expert that it has, or has no room for, is passed over.
  void add(int expert) {
    if (count_ < kMostExperts && !has(expert)) experts_[count_++] = expert;
  }

  [[nodiscard]] bool has(int expert) const { return std::ranges::count(experts(), expert) > 0; }
  [[nodiscard]] std::span<const int> experts() const { return std::span(experts_).first(count_); }

 private:
  int count_ = 0;
  std::array<int, kMostExperts> experts_{};
};

}  // namespace hostmoe::moe::ahead
