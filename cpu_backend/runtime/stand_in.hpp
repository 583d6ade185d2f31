// Decides who has a worker's core when one of the program's threads runs there too. Two threads that compete for a
// core pre-empt each other in the middle of tiles, so the program's thread replaces the worker, which then sleeps.
//
// - A caller that waits for a job runs the replaced worker's tiles. The worker stays replaced between calls, since the
//   caller is still using the core. It is recalled when there is a job and no caller at work.
// - A thread that drives a GPU spins inside CUDA, and runs no tiles. The other workers take over that share of the
//   GPU's jobs, and the worker is recalled only for other work.
//
// At most one worker is replaced. Throughout, `near` is the worker on the calling thread's core, or kNobody.
#pragma once

#include "cpu_backend/runtime/doorbell.hpp"
#include "cpu_backend/runtime/idle_workers.hpp"
#include "cpu_backend/runtime/job_queue.hpp"

namespace hostmoe::runtime {

class StandIn {
 public:
  StandIn(const JobQueue& foreground, const JobQueue& background, const DoorbellWatch& doorbell, IdleWorkers& idle)
      : foreground_(foreground), background_(background), doorbell_(doorbell), idle_(idle), in_task_(idle.count()) {}

  // If the workers are not pinned, they are all alike, and every thread counts as being on the core of worker 0.
  void note_pinning(std::span<const topology::Seat> seats);
  [[nodiscard]] int worker_on_this_core() const;
  [[nodiscard]] bool knows_cores() const { return !worker_of_cpu_.empty(); }

  [[nodiscard]] int replaced() const { return replaced_.load(); }
  [[nodiscard]] bool is_caller_at_work() const { return is_caller_at_work_.load(); }

  // A caller that waits behind a task needs no core, and that task may be waiting for the background.
  [[nodiscard]] bool caller_needs_core() const { return is_caller_at_work() && !foreground_.is_reserved(); }

  // Returns false if the calling thread is on no worker's core, or another caller is at work.
  bool begin_work(int near);
  void end_work() { is_caller_at_work_.store(false); }

  // Returns whether the GPU's thread should replace that worker now.
  bool note_gpu_thread(int near);
  [[nodiscard]] bool has_gpu_thread() const { return under_gpu_thread_.load() != kNobody; }

  // Replaces the worker under the GPU's thread again, if the work for which it was recalled is done.
  void restore_gpu_thread();

  void note_task(int worker, bool is_inside) {
    if (in_task_[worker].flag.load() != is_inside) in_task_[worker].flag.store(is_inside);
  }

  // Every change that can make is_recalled true must be followed by recall_if_needed, which wakes the worker. The
  // worker itself then takes its core back.
  [[nodiscard]] bool is_recalled(int worker) const { return replaced() == worker && needs_every_worker(); }
  void recall_if_needed();
  void take_core_back(int worker) { replaced_.compare_exchange_strong(worker, kNobody); }

 private:
  struct alignas(kContendedAlignment) InTask {
    std::atomic<bool> flag{false};
  };

  [[nodiscard]] bool needs_every_worker() const;
  [[nodiscard]] bool can_do_without_replaced() const;

  const JobQueue& foreground_;
  const JobQueue& background_;
  const DoorbellWatch& doorbell_;
  IdleWorkers& idle_;
  std::vector<InTask> in_task_;
  std::vector<int> worker_of_cpu_;
  std::atomic<int> replaced_{kNobody};
  std::atomic<int> under_gpu_thread_{kNobody};  // This is the worker on whose core a GPU's thread was last seen.
  alignas(kContendedAlignment) std::atomic<bool> is_caller_at_work_{false};
};

}  // namespace hostmoe::runtime
