// The threads that run jobs and tasks, and the callers who wait for them. Three files implement it:
//   worker_pool.cpp   the workers: their start, their loop and their end
//   pool_jobs.cpp     submitting jobs, and working while waiting for them
//   pool_tasks.cpp    submitting and running tasks
//
// A waiting caller that runs on a worker's core takes that worker's place, and the worker sleeps on "the bench". It
// stays there between calls, since the caller is still using the core, and returns when there is a job and no caller.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu_backend/runtime/doorbell.hpp"
#include "cpu_backend/runtime/float_mode.hpp"
#include "cpu_backend/runtime/idle_workers.hpp"
#include "cpu_backend/runtime/job_queue.hpp"
#include "cpu_backend/runtime/task.hpp"
#include "cpu_backend/runtime/task_shards.hpp"
#include "hostmoe/backend.hpp"
#include "topology/placement.hpp"

namespace hostmoe::runtime {

class WorkerPool final : JobQueue::Listener {
 public:
  // Of the options, it reads those for waiting and for the queue. The topology must outlive the constructor only.
  WorkerPool(const topology::Topology& topology, const topology::Placement& placement,
             const BackendOptions& options = {});
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  // All three throw Error after shutdown. None throws the job's own error: see Job::rethrow.
  void run(Job& job);
  void submit(Job& job);  // waits while the queue is full
  void post(Job& job);    // never waits, so the caller must bound its jobs itself

  void wait(const Job& job);

  // Waits for every turn accepted so far. Not for a worker.
  void wait_for_jobs() { wait_for_turn(jobs_.accepted()); }

  // Both wait while the queue is full, and throw Error after shutdown. The caller must release the result.
  Task* enqueue(std::unique_ptr<detail::Callable> callable);
  Task* enqueue_in_order(std::unique_ptr<detail::Callable> callable);

  // The task's pool may be gone.
  static void wait(Task& task);

  // Waits for all that has been accepted, except for so many of the newest turns.
  void wait_for_all_but(std::size_t newest);

  // Announces more signals. Until all have come, one idle worker watches the doorbell instead of sleeping. A pool has
  // one doorbell, which must stay valid until shutdown.
  void expect(Doorbell& doorbell, int signals);

  // The first half of shutting down: refuses further tasks and finishes the others, which may still submit jobs.
  void finish_tasks();

  // Finishes all that was accepted, then ends the threads. One thread at a time may call it, and never a worker.
  void shut_down();

  [[nodiscard]] bool is_own_thread() const { return this_worker() != nullptr; }

  // One for each worker, and one for a caller who works in a worker's place.
  [[nodiscard]] int thread_slots() const { return static_cast<int>(workers_.size()) + 1; }

  // Why a worker could not be confined to its CPUs, if one could not.
  [[nodiscard]] std::error_code pinning_error() const { return pinning_error_; }

  [[nodiscard]] bool spins() const { return spins_; }

  // See Backend::share_cores.
  void share_cores(bool shared) {
    if (shares_cores_.load() != shared) shares_cores_.store(shared);
  }

  // Whether an idle worker should sleep at once. Even 50 us of spinning after a call would keep the caller's threads
  // from waking on their cores.
  [[nodiscard]] bool yields_cores() const {
    return shares_cores_.load() && !fixed_spin_ && jobs_.unfinished() == 0 && !doorbell_.expecting();
  }

 private:
  class Guest;

  struct alignas(kContendedAlignment) Worker {
    WorkerPool* pool = nullptr;
    int index = 0;
    bool holds_turn = false;            // it is inside a task that runs in order
    std::atomic<Turn> awaited_turn{0};  // by the task that it is in, unless that turn has finished
    SpinBudget budget;
    std::error_code pinning_error;
    std::exception_ptr start_error;
    std::thread thread;
    alignas(kContendedAlignment) std::atomic<bool> crowded{false};  // a submitter has used its core since its last wait
  };

  void start_workers(const topology::Topology& topology, const topology::Placement& placement,
                     const BackendOptions& options);
  void choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin);
  void serve(Worker& self);
  void rest_on_bench(Worker& self);
  [[nodiscard]] Worker* this_worker() const;
  [[nodiscard]] int worker_on_this_core() const;

  template <class KeepGoing>
  void run_tiles(int worker, int thread, KeepGoing keep_going);
  template <class KeepWatching>
  void watch_doorbell(KeepWatching keep_watching);
  void await_turn(Worker& self, Turn turn, const std::function<bool()>& done);
  void work_until(Worker& self, Turn last_needed, const std::function<bool()>& done);
  void wait_for_turn(Turn turn);
  void wait_for_room();
  void wake_for_tiles();
  [[nodiscard]] bool needs_every_worker() const;
  void recall_if_needed();

  [[nodiscard]] nanoseconds brief_spin(int near) const;
  std::unique_ptr<Task> make_task(std::unique_ptr<detail::Callable> callable, int near);
  bool run_any_task(Worker& self);
  bool run_due_task(Worker& self, Turn last);
  void run_unless_begun(Worker& self, Task& task);
  void await_unordered(Worker& self, Task& task);
  [[nodiscard]] Turn turn_holding_up(const Task& task) const;
  void announce_awaited(Worker& self, Turn turn);
  void pass_on_need(int near);

  void tiles_published() override;
  void task_due() override;
  void job_done() override;

  static thread_local Worker* current_worker_;

  std::vector<Worker> workers_;
  std::vector<int> worker_of_cpu_;  // empty if the workers are not pinned
  std::error_code pinning_error_;
  std::uint64_t capacity_;
  std::optional<nanoseconds> fixed_spin_;
  bool spins_ = false;
  std::atomic<bool> shares_cores_{false};
  std::atomic<int> started_{0};
  std::atomic<bool> ready_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> benched_{kNobody};
  std::atomic<int> awaiting_tasks_{0};  // workers that wait, inside a task, for another's task

  JobQueue jobs_;
  TaskShards tasks_;
  IdleWorkers idle_;
  DoorbellWatch doorbell_;

  alignas(kContendedAlignment) std::atomic<bool> guest_present_{false};
  SpinBudget guest_budget_;
  SpinBudget onlooker_budget_;
  WaitPoint helpers_;    // those who run tiles while they wait: the guest, and workers inside a task
  WaitPoint onlookers_;  // those who only wait
};

template <class KeepGoing>
void WorkerPool::run_tiles(int worker, int thread, KeepGoing keep_going) {
  const DefaultFloatMode float_mode;
  jobs_.work(worker, thread, keep_going);
}

template <class KeepWatching>
void WorkerPool::watch_doorbell(KeepWatching keep_watching) {
  if (doorbell_.watch(spins(), keep_watching) && doorbell_.unwatched()) idle_.wake_one(worker_on_this_core());
}

}  // namespace hostmoe::runtime
