// A GPU signals that a job is ready by writing a flag in memory, which we call the doorbell. Writing memory wakes no
// thread, so every signal is announced beforehand, and one thread polls for as long as any is expected.
#pragma once

#include <atomic>
#include <cstdint>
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

  // Polls once, and then until no signal is expected or `keep_watching` says no. Returns false without polling if no
  // signal is expected or another thread is polling.
  template <class KeepWatching>
  bool watch(bool cpu_to_itself, KeepWatching keep_watching) {
    if (!unwatched() || watching_.exchange(true)) return false;
    // The signal may depend on a thread that needs this very core, so the watcher yields about every ten microseconds,
    // or at every check if it has no CPU to itself.
    const int checks_between_yields = cpu_to_itself ? 256 : 1;
    Doorbell& doorbell = *doorbell_.load();
    unsigned checks = 0;
    do {
      if (const int answered = doorbell.answer(); answered > 0) {
        expected_.fetch_sub(answered);
      } else if (++checks % checks_between_yields == 0) {
        std::this_thread::yield();
      } else {
        relax_cpu();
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
  std::atomic<Doorbell*> doorbell_{nullptr};
  std::atomic<std::int64_t> expected_{0};
  std::atomic<bool> watching_{false};
  bool closed_ = false;
  WaitPoint released_;
};

}  // namespace hostmoe::runtime
