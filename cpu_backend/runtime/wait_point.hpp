// The one way in which any thread of hostmoe waits.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace hostmoe::runtime {

// Keeps a variable that several cores write away from its neighbours. Two lines, as cores fetch them in pairs.
inline constexpr std::size_t kContendedAlignment = 128;

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Spins for a time, then sleeps on a condition variable. Notifying costs one load unless someone sleeps.
//
// The condition must read, and the notifier must first have written, sequentially consistent atomics. Then either the
// waiter sees the change or the notifier sees the sleeper, and no wake-up is lost.
class alignas(kContendedAlignment) WaitPoint {
 public:
  template <class Condition>
  void wait(std::chrono::nanoseconds spin_budget, Condition holds) {
    if (holds() || spin(spin_budget, holds)) return;
    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1);
    wake_.wait(lock, holds);
    sleepers_.fetch_sub(1);
  }

  void notify_all() {
    if (sleepers_.load() == 0) return;
    // A sleeper holds the mutex from its last check until it is asleep.
    { const std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

 private:
  // The budget is time, not iterations: a pause takes from 0 to 140 cycles, depending on the CPU.
  template <class Condition>
  static bool spin(std::chrono::nanoseconds budget, Condition& holds) {
    if (budget.count() <= 0) return false;
    constexpr int kChecksPerClockRead = 16;  // a clock read costs about as much as one pause
    const auto deadline = std::chrono::steady_clock::now() + budget;
    do {
      for (int i = 0; i < kChecksPerClockRead; ++i) {
        relax_cpu();
        if (holds()) return true;
      }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace hostmoe::runtime
