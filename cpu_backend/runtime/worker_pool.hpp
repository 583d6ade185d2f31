// The pinned threads that feed on a TaskQueue, and the callers who wait for them.
//
// A waiting caller that runs on a worker's core takes that worker's place, and the worker sleeps on "the bench". It
// stays there between calls, since the caller is still using the core, and returns when there is work and no caller.
#pragma once

#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <vector>

#include "cpu_backend/runtime/task_queue.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "topology/placement.hpp"

namespace hostmoe::runtime {

// A source of jobs that cannot wake anybody, such as a flag that a device writes.
class Doorbell {
 public:
  // Submits the jobs whose signal has come, and returns how many. One thread at a time calls it.
  virtual int answer() noexcept = 0;

 protected:
  ~Doorbell() = default;
};

class WorkerPool final : TaskQueue::Listener {
 public:
  WorkerPool(const topology::Topology& topology, const topology::Placement& placement);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  // Both throw Error after shutdown. Neither throws the job's own error: see Job::rethrow.
  void submit(Job& job);
  void run(Job& job);

  void wait(const Job& job);

  // Announces more signals. Until all have come, one idle worker watches the doorbell instead of sleeping. A pool has
  // one doorbell, which must stay valid until shutdown.
  void expect(Doorbell& doorbell, int signals);

  // Finishes the jobs that were accepted, then ends the threads.
  void shut_down();

  // One for each worker, and one for a caller who works in a worker's place.
  [[nodiscard]] int thread_slots() const { return static_cast<int>(workers_.size()) + 1; }

  // Why a worker could not be pinned, if one could not.
  [[nodiscard]] std::error_code pinning_error() const { return pinning_error_; }

 private:
  class Guest;
  static constexpr int kNobody = -1;

  struct alignas(kContendedAlignment) Worker {
    int partition = 0;
    std::error_code pinning_error;
    std::atomic<bool> in_tiles{false};
    std::thread thread;
  };

  void start_workers(const topology::Topology& topology, const topology::Placement& placement);
  void serve(int index);
  void rest_on_bench(int index);
  template <class KeepWatching>
  void watch_doorbell(KeepWatching keep_watching);
  [[nodiscard]] bool doorbell_unwatched() const { return expected_signals_.load() > 0 && !watching_.load(); }
  [[nodiscard]] bool needs_every_worker() const;
  void recall_if_needed();
  [[nodiscard]] int worker_on_this_core() const;
  [[nodiscard]] std::chrono::nanoseconds spin_budget() const { return spin_budget_.load(std::memory_order_relaxed); }

  void tiles_published() override;
  void job_done() override;

  TaskQueue queue_;
  std::vector<Worker> workers_;
  std::unordered_map<int, int> worker_of_cpu_;  // empty if the workers are not pinned
  std::error_code pinning_error_;
  std::atomic<std::chrono::nanoseconds> spin_budget_{};
  std::atomic<int> started_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<int> benched_{kNobody};
  alignas(kContendedAlignment) std::atomic<bool> guest_present_{false};

  alignas(kContendedAlignment) std::atomic<Doorbell*> doorbell_{nullptr};
  std::atomic<std::int64_t> expected_signals_{0};
  std::atomic<bool> watching_{false};
  bool doorbell_closed_ = false;

  WaitPoint idle_workers_;
  WaitPoint bench_;
  WaitPoint guest_;
  WaitPoint onlookers_;  // callers who wait without working
};

}  // namespace hostmoe::runtime
