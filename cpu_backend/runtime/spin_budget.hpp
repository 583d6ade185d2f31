// How long a waiter spins before it sleeps.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>

namespace hostmoe::runtime {

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

// A budget is fixed, or learnt from the waits that it has seen. Threads may share one: a lost update costs only a
// poorer guess.
class SpinBudget {
 public:
  // About what it costs to hand the CPU to another thread, so a spin this short takes nothing from it.
  static constexpr nanoseconds kContextSwitch = std::chrono::microseconds(3);

  // A sleep and its wake-up cost about this much, so a shorter spin would save nothing.
  static constexpr nanoseconds kLeast = std::chrono::microseconds(50);

  // After a gap longer than this, a wake-up costs under 2% of the gap. At ten calls a second, spinning can then
  // cost 2.5% of a core.
  static constexpr nanoseconds kMost = std::chrono::microseconds(2500);

  // An adaptive budget starts at this length, which spans the GPU's work between two layers in most models.
  static constexpr nanoseconds kFirst = std::chrono::milliseconds(1);

  // A spinner that stalls for this long has been pre-empted. Interrupts are shorter, and scheduler slices longer.
  static constexpr nanoseconds kPreempted = std::chrono::microseconds(500);

  constexpr explicit SpinBudget(nanoseconds fixed = {}) : length_(fixed) {}

  // Call this before the first wait. Without a length, the budget is adaptive.
  void choose(std::optional<nanoseconds> fixed) {
    adaptive_ = !fixed;
    length_ = fixed.value_or(kFirst);
  }

  [[nodiscard]] bool adaptive() const { return adaptive_; }

  [[nodiscard]] nanoseconds at(Clock::time_point now) const {
    return now < resumes_at_.load(kRelaxed) ? nanoseconds() : length_.load(kRelaxed);
  }

  // A short wait never shrinks the budget, which costs nothing until a wait outlasts it. One long gap, such as that
  // between two tokens, leaves enough for the short ones that follow.
  void learn(nanoseconds waited) {
    if (!adaptive_) return;
    const nanoseconds length = length_.load(kRelaxed);
    const nanoseconds next = std::clamp(waited > kMost ? length * 3 / 4 : std::max(length, 2 * waited), kLeast, kMost);
    if (next != length) length_.store(next, kRelaxed);
  }

  // Another thread took the CPU. Spinning pauses for a short time, in case that thread was only passing. The
  // pause grows each time that the thread is still there when spinning resumes.
  void back_off(Clock::time_point now, nanoseconds stall) {
    constexpr int kGrowth = 4;
    constexpr int kStallsUntilForgotten = 8;
    constexpr nanoseconds kLongestPause = std::chrono::milliseconds(250);  // A lasting rival loses about 1%.
    const bool still_there = now - resumes_at_.load(kRelaxed) < kStallsUntilForgotten * stall;
    const nanoseconds pause =
        std::min(std::max(still_there ? kGrowth * pause_.load(kRelaxed) : stall, stall), kLongestPause);
    pause_.store(pause, kRelaxed);
    resumes_at_.store(now + pause, kRelaxed);
  }

  // Another thread is known to be using the CPU, and may be waiting for it through the next few scheduler slices.
  void pause_for_neighbour(Clock::time_point now) {
    constexpr nanoseconds kPause = std::chrono::milliseconds(10);
    resumes_at_.store(std::max(resumes_at_.load(kRelaxed), now + kPause), kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  bool adaptive_ = false;
  std::atomic<nanoseconds> length_;
  std::atomic<nanoseconds> pause_{};
  std::atomic<Clock::time_point> resumes_at_{};
};

// The budget of a thread that must sleep at once. Waits write only to an adaptive budget, so all can share this one.
inline constinit SpinBudget no_spin;

}  // namespace hostmoe::runtime
