// The one way in which hostmoe's threads sleep until a condition holds. The Spin model checker has its protocol as
// wait_point.pml.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "cpu_backend/runtime/spin_budget.hpp"
#include "cpu_backend/runtime/thread_state.hpp"

namespace hostmoe::runtime {

// Keeps a variable that several cores write away from its neighbours. It is two cache lines, because cores fetch
// lines in pairs.
inline constexpr std::size_t kContendedAlignment = 128;

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// What a thread does between two looks at its condition while it spins, and when it stops spinning.
struct Relaxing {
  static void step() { relax_cpu(); }
  static void end() {}
};

// Most waits have no deadline. In particular idle workers have none, so that no timer wakes an idle process.
using Deadline = std::optional<Clock::time_point>;

inline bool has_passed(Deadline deadline) { return deadline && Clock::now() >= *deadline; }

// A shorter sleep would hardly free the core.
inline constexpr nanoseconds kShortestNap = std::chrono::microseconds(10);

// A GPU writes memory and notifies nobody, so a thread that waits for it can only sleep until this time and look again.
// Each nap is a small share of the wait so far, so it makes that wait no more than that share longer.
inline Deadline time_of_next_look(Clock::time_point waiting_since) {
  constexpr nanoseconds kLongestNap = std::chrono::milliseconds(250);
  constexpr int kWaitPerNap = 50;
  const Clock::time_point now = Clock::now();
  return now + std::clamp<nanoseconds>((now - waiting_since) / kWaitPerNap, kShortestNap, kLongestNap);
}

// Spins for a time, then sleeps on a condition variable. Notifying costs one load, unless someone has gone to sleep
// since the last time.
//
// The condition must read, and the notifier must first have written, sequentially consistent atomics. Then either the
// waiter sees the change or the notifier sees the sleeper, and no wake-up is lost.
class alignas(kContendedAlignment) WaitPoint {
 public:
  // `before_sleep` runs once, if spinning was not enough.
  template <class Condition, class Action = void (*)(), class Pastime = Relaxing>
  void wait(
      SpinBudget& budget, Condition holds, Deadline deadline = {}, Action before_sleep = [] {}, Pastime pastime = {}) {
    if (holds()) return;
    const Clock::time_point start = Clock::now();
    const auto is_over = [&] { return holds() || has_passed(deadline); };
    const bool was_enough = spin(budget, start, is_over, [&] { pastime.step(); });
    pastime.end();
    if (was_enough) return;
    before_sleep();
    sleep(holds, deadline);
    budget.learn(Clock::now() - start);
  }

  // For one of a runtime's own threads, which waits for the others. They are not pinned. If it slept, Linux would move
  // another of them to its idle core, or wake it on the waker's, and two on one core make all the runtime's own
  // spinning waits last a time slice. So it stays runnable, and offers its core in case the thread that it waits for is
  // there.
  template <class Condition>
  void wait_for_peers(Condition holds, Deadline deadline = {}, bool is_peer_on_this_cpu = false) {
    // An offer that comes too soon gives a busy process the rest of the time slice.
    constexpr nanoseconds kBetweenOffers = std::chrono::microseconds(30);
    constexpr nanoseconds kSeveralTimeSlices = std::chrono::milliseconds(20);
    if (holds()) return;
    SpinBudget between_offers(kBetweenOffers);
    const Clock::time_point start = Clock::now();
    if (is_peer_on_this_cpu) std::this_thread::yield();
    for (Clock::time_point now = start; now - start < kSeveralTimeSlices; now = Clock::now()) {
      if (spin(between_offers, now, [&] { return holds() || has_passed(deadline); })) return;
      std::this_thread::yield();
    }
    sleep(holds, deadline);
  }

  template <class Condition>
  void sleep(Condition holds, Deadline deadline = {}) {
    if (holds()) return;
    const NoThreadCancel no_cancel;
    std::unique_lock lock(mutex_);
    const auto may_wake = [&] {
      has_sleepers_.store(true);
      return holds();
    };
    if (!deadline) return wake_.wait(lock, may_wake);
    wake_.wait_until(lock, *deadline, may_wake);
  }

  // `holds` can spare the sleepers a wake-up that would find their condition false. Every change that can make the
  // condition true must then be followed by this call.
  template <class Condition = std::true_type>
  void notify_all(Condition holds = {}) {
    if (!has_sleepers_.load() || !holds() || !has_sleepers_.exchange(false)) return;
    // A sleeper holds the mutex from its last check until it is asleep.
    { const std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

  // The first half of a wait; it returns whether the condition came to hold.
  // The budget is time, not iterations: a pause takes from 0 to 140 cycles, depending on the CPU.
  template <class Condition, class Step = void (*)()>
  static bool spin(SpinBudget& budget, Clock::time_point start, const Condition& holds, Step step = relax_cpu) {
    constexpr int kChecksPerClockRead = 16;  // Reading the clock costs about as much as one pause.
    const nanoseconds length = budget.at(start);
    for (Clock::time_point now = start; now - start < length;) {
      bool held = false;
      for (int i = 0; i < kChecksPerClockRead && !held; ++i) {
        step();
        held = holds();
      }
      const Clock::time_point before = std::exchange(now, Clock::now());
      if (budget.adaptive() && now - before > SpinBudget::kPreempted) {
        budget.back_off(now, now - before);
        return held;
      }
      if (held) {
        budget.learn(now - start);
        return true;
      }
    }
    return false;
  }

 private:
  std::atomic<bool> has_sleepers_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace hostmoe::runtime
