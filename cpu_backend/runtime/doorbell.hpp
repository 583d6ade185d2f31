// A GPU signals that a job is ready by writing a flag in memory, which we call the doorbell. Writing memory wakes no
// thread, so every signal is announced beforehand, and one thread polls for as long as any is expected.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::runtime {

class Doorbell {
 public:
  // Submits the jobs whose signal has come, and returns how many. One thread at a time calls it.
  virtual int answer() noexcept = 0;

 protected:
  ~Doorbell() = default;
};

class alignas(kContendedAlignment) DoorbellWatch {
 public:
  void expect(Doorbell& doorbell, int signals) {
    doorbell_.store(&doorbell);
    expected_.fetch_add(signals);
  }

  [[nodiscard]] bool expecting() const { return expected_.load() > 0; }
  [[nodiscard]] bool unwatched() const { return expecting() && !watching_.load(); }

  [[nodiscard]] bool napping() const { return napping_.load(); }

  // Polls once, and then until no signal is expected or `keep_watching` says no. Returns false without polling if no
  // signal is expected or another thread is polling. After a long silence it calls `nap(is_over, deadline)` between
  // polls, which should sleep until that condition holds or that time has come.
  template <class KeepWatching, class Nap>
  bool watch(bool cpu_to_itself, KeepWatching keep_watching, Nap nap) {
    if (!unwatched() || watching_.exchange(true)) return false;
    // The signal may depend on a thread that needs this very core, so the watcher yields about every ten microseconds,
    // or at every check if it has no CPU to itself.
    const unsigned checks_between_yields = cpu_to_itself ? 256 : 1;
    Doorbell& doorbell = *doorbell_.load();
    unsigned checks = 0;
    do {
      if (const int answered = doorbell.answer(); answered > 0) {
        expected_.fetch_sub(answered);
        silence_.reset();
      } else if (++checks % checks_between_yields != 0) {
        relax_cpu();
      } else if (const Deadline end = end_of_nap()) {
        napping_.store(true);
        nap([&] { return expected_.load() != silence_->expected || !keep_watching(); }, end);
        napping_.store(false);
        --checks;  // One poll is enough before the next nap.
      } else {
        std::this_thread::yield();
      }
    } while (expecting() && keep_watching());
    watching_.store(false);
    released_.notify_all();
    return true;
  }

  // Waits for the present watcher, and keeps later ones away. One thread at a time may call it.
  void close() {
    while (!closed_ && watching_.exchange(true)) released_.sleep([this] { return !watching_.load(); });
    closed_ = true;
  }

 private:
  // A time in which no signal has come and none has been announced.
  struct Silence {
    Clock::time_point start;
    std::int64_t expected;
  };

  // The GPU may be busy with something long, or its context may have died, in which case the signal never comes. A nap
  // is a small share of the silence so far, so it delays a signal that does come by no more than that share.
  Deadline end_of_nap() {
    constexpr nanoseconds kLongestSpin = std::chrono::milliseconds(50);
    constexpr nanoseconds kLongestNap = std::chrono::milliseconds(250);
    constexpr int kSilencePerNap = 50;
    const Clock::time_point now = Clock::now();
    if (const std::int64_t expected = expected_.load(); !silence_ || silence_->expected != expected)
      silence_ = {now, expected};
    const nanoseconds length = now - silence_->start;
    return length > kLongestSpin ? Deadline(now + std::min(length / kSilencePerNap, kLongestNap)) : Deadline();
  }

  std::optional<Silence> silence_;  // Only the watcher touches it.
  std::atomic<bool> napping_{false};
  std::atomic<Doorbell*> doorbell_{nullptr};
  std::atomic<std::int64_t> expected_{0};
  std::atomic<bool> watching_{false};
  bool closed_ = false;
  WaitPoint released_;
};

}  // namespace hostmoe::runtime
