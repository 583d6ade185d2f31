// Adds up what calls have done, for a layer or for all of a backend.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "base/rounding.hpp"
#include "hostmoe/counters.hpp"

namespace hostmoe::moe {

class alignas(kCacheLineBytes) Meter {
 public:
  // What is added goes to `total` too, unless that is null.
  explicit Meter(std::shared_ptr<Meter> total) : total_(std::move(total)) {}

  void add(const Counters& call) {
    for (Meter* meter = this; meter != nullptr; meter = meter->total_.get()) {
      for (std::size_t i = 0; i < kCounted.size(); ++i) {
        if (call.*kCounted[i] != 0) meter->sums_[i].fetch_add(call.*kCounted[i], std::memory_order_relaxed);
      }
    }
  }

  [[nodiscard]] Counters read() const {
    Counters counters;
    for (std::size_t i = 0; i < kCounted.size(); ++i) counters.*kCounted[i] = sums_[i].load(std::memory_order_relaxed);
    return counters;
  }

 private:
  static constexpr std::array kCounted{
      &Counters::calls,        &Counters::tokens,           &Counters::bytes_read,         &Counters::queued_ns,
      &Counters::computing_ns, &Counters::look_ahead_calls, &Counters::look_ahead_guesses, &Counters::look_ahead_hits};

  std::array<std::atomic<std::uint64_t>, kCounted.size()> sums_{};
  std::shared_ptr<Meter> total_;
};

}  // namespace hostmoe::moe
