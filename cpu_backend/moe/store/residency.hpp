// Which of a layer's experts are here, and how often each has been asked for.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

namespace hostmoe::moe {

class Residency {
 public:
  Residency(int experts, std::span<const int> left_out) : places_(experts), hits_(experts) {
    for (const int expert : left_out) places_[expert] = kAbsent;
    for (int& place : places_) {
      if (place != kAbsent) place = held_++;
    }
  }

  [[nodiscard]] int experts() const { return static_cast<int>(places_.size()); }
  [[nodiscard]] int held() const { return held_; }
  [[nodiscard]] bool holds(int expert) const { return places_[expert] != kAbsent; }

  [[nodiscard]] std::vector<int> held_experts() const {
    std::vector<int> held;
    for (int expert = 0; expert < experts(); ++expert) {
      if (holds(expert)) held.push_back(expert);
    }
    return held;
  }

  // The expert's number among those that are held.
  [[nodiscard]] int place(int expert) const { return places_[expert]; }

  // One thread at a time counts, so this needs no locked instruction.
  void count_hits(int expert, int count) const {
    hits_[expert].store(hits_[expert].load(std::memory_order_relaxed) + count, std::memory_order_relaxed);
  }

  [[nodiscard]] std::vector<std::uint64_t> hits() const { return {hits_.begin(), hits_.end()}; }

 private:
  static constexpr int kAbsent = -1;

  std::vector<int> places_;
  int held_ = 0;
  mutable std::vector<std::atomic<std::uint64_t>> hits_;
};

}  // namespace hostmoe::moe
