// A GPU signals that a job is ready by writing a flag in memory, which we call the doorbell. Writing memory wakes no
// thread, so every signal is announced beforehand, and one worker, the watcher, polls for as long as any is expected.
// Threads that keep the watcher from its core, or from being chosen, take a look themselves.
#pragma once

#include "cpu_backend/runtime/job.hpp"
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
    count(signals);
  }

  [[nodiscard]] bool expecting() const { return expected_.load() > 0; }
  [[nodiscard]] bool unwatched() const { return expecting() && watcher() == kNobody; }
  [[nodiscard]] int watcher() const { return watcher_.load(); }

  // When a signal was last announced or answered.
  [[nodiscard]] Clock::time_point silent_since() const { return silent_since_.load(); }

  // Returns false if another worker is the watcher.
  bool begin_watch(int worker) {
    int nobody = kNobody;
    return watcher_.compare_exchange_strong(nobody, worker);
  }
  void end_watch() { watcher_.store(kNobody); }

  // Answers the signals that have come, unless another thread is doing that.
  void look() {
    if (!expecting() || is_answering_.exchange(true)) return;
    if (const int answered = doorbell_.load()->answer(); answered > 0) count(-answered);
    is_answering_.store(false);
    answered_.notify_all();
  }

  // The watcher calls this before it looks. It may have pre-empted the very thread that is answering, and until that
  // has finished, nobody can look and `silent_since` is out of date.
  void await_answer() {
    answered_.sleep([this] { return !is_answering_.load(); });
  }

  // Waits for a thread that is answering, and keeps later ones away. Call it only once.
  void close() {
    while (is_answering_.exchange(true)) await_answer();
  }

 private:
  void count(int signals) {
    expected_.fetch_add(signals);
    silent_since_.store(Clock::now());
  }

  std::atomic<Doorbell*> doorbell_{nullptr};
  std::atomic<std::int64_t> expected_{0};
  std::atomic<Clock::time_point> silent_since_{};
  std::atomic<int> watcher_{kNobody};

  // Every look writes this, while all idle workers keep reading the members above.
  alignas(kContendedAlignment) std::atomic<bool> is_answering_{false};
  WaitPoint answered_;
};

}  // namespace hostmoe::runtime
