// The threads that run jobs and tasks. worker_pool.cpp has the workers' side, callers.cpp has the side of the
// threads that submit jobs and wait for them, and background.cpp has what is special to background jobs.
//
// A waiting caller that runs on a worker's core would compete with that worker, so it replaces it: the caller runs the
// worker's tiles, and the worker sleeps. The worker stays replaced between calls, since the caller is still using the
// core. It is recalled when there is a job and no such caller.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu_backend/runtime/doorbell.hpp"
#include "cpu_backend/runtime/float_mode.hpp"
#include "cpu_backend/runtime/idle_workers.hpp"
#include "cpu_backend/runtime/job_queue.hpp"
#include "cpu_backend/runtime/task_source.hpp"
#include "hostmoe/options.hpp"
#include "topology/placement.hpp"

namespace hostmoe::runtime {

class WorkerPool final : JobQueue::Listener, Overtaking {
 public:
  // The pool reads the options for waiting and the queue's capacity. The topology must outlive only the constructor,
  // and the TaskSource must outlive the pool.
  WorkerPool(const topology::Topology& topology, const topology::Placement& placement, const BackendOptions& options,
             TaskSource& tasks);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  // All three throw Error after shutdown. None throws the job's own error: see Job::rethrow.
  void run(Job& job);     // Ends when the job is done. If BackendOptions::while_waiting throws, that cancels it.
  void submit(Job& job);  // Waits only while the queue is full, but acts like run in a task that holds a turn.
  void post(Job& job);    // Never waits, so the caller must bound the number of its jobs itself.

  // A task keeps to the deadline only for a background job.
  void wait(const Job& job, Deadline deadline = {});

  // A thread that prepares background work calls this between short steps. It sleeps while any other job runs, but for
  // a few milliseconds at most.
  void step_aside();

  // Neither waits. See JobQueue.
  void cancel(Job& job) { queue_of(job).cancel(job); }
  void cancel_all() {
    jobs_.cancel_all();
    background_.cancel_all();
  }

  // These wait for the turns up to that one, or for all that have been accepted. A worker must not call them.
  void wait_for_turn(Turn turn);
  void wait_for_jobs() { wait_for_turn(jobs_.accepted()); }

  [[nodiscard]] Trace& trace() { return trace_; }
  [[nodiscard]] const IdleWorkers& idle_workers() const { return idle_; }

  // Announces that so many more signals will come. Until all have, one idle worker watches the doorbell instead of
  // sleeping. A pool has one doorbell, which must stay valid until shutdown.
  void expect(Doorbell& doorbell, int signals);

  // A thread that drives a GPU spins inside CUDA while it waits, and a worker on the same CPU would be pre-empted in
  // the middle of its tiles. So if every CPU has a worker, such a thread replaces one from now on, although it runs no
  // tiles, and the other workers take over that share. A submitted job still gets every worker.
  void leave_core_to_this_thread();

  // Finishes all that was accepted, then ends the threads. One thread at a time may call it, and never a worker.
  void shut_down();

  [[nodiscard]] bool is_own_thread() const { return this_worker() != kNobody; }
  [[nodiscard]] int worker_count() const { return static_cast<int>(workers_.size()); }

  // How many threads can be inside tiles at once: the workers, and a caller while the worker that it has replaced
  // finishes a tile.
  [[nodiscard]] int max_threads() const { return worker_count() + 1; }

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

  // The rest of the public functions are for the TaskSource.

  [[nodiscard]] JobQueue& jobs() { return jobs_; }

  // The index of the calling thread, or kNobody if it is not one of this pool's workers.
  [[nodiscard]] int this_worker() const;

  // The worker that is pinned to the calling thread's core, or kNobody. If the workers are not pinned, it is worker 0.
  [[nodiscard]] int worker_on_this_core() const;

  // Queues a reservation and returns its turn. Any thread but a worker first waits while the queue is full.
  Turn reserve_turn(Reservation& reservation);

  // Makes sure that some worker will look for tasks, unless all are busy. `near` is the calling thread's
  // worker_on_this_core, here and below.
  void wake_for_task(int near) { idle_.wake_one(near); }

  // A submitter wakes nobody while some worker is looking for work. That worker may be about to spend an hour in a
  // task, so it calls this first, to wake another for whatever is left.
  void begin_task(int worker);

  // Keeps the worker on the calling thread's core from spinning for a while. A thread that enqueues tasks runs in
  // bursts that are too short for that worker to notice as pre-emption.
  void keep_from_spinning(int near);

  // How long a thread should spin when it waits for a task. It may share a core with the worker that runs the task, in
  // which case spinning only delays the task, so the length is short and is not learnt.
  [[nodiscard]] nanoseconds spin_for_task(int near) const;

  // Has a worker that waits inside a task run tiles until the condition holds. Whoever changes what the condition reads
  // must call notify_helpers; the pool does so itself when a job ends or a reservation is due.
  enum class Awaited { turn, task };
  void run_tiles_until(int worker, const std::function<bool()>& holds, Awaited awaited);
  void notify_helpers() { helpers_.notify_all(); }

  // Unlike wait_for_turn, this runs no tiles and never spins.
  void sleep_until_finished(Turn turn) {
    onlookers_.sleep([&] { return jobs_.finished() >= turn; });
  }

 private:
  class WaitingCaller;

  // Of the workers that share a CPU, one at a time runs background tiles. More would be no faster, and a caller on that
  // CPU would have to sit out a time slice of each.
  struct alignas(kContendedAlignment) Cpu {
    std::vector<int> workers;
    std::atomic<bool> runs_background{false};
    std::atomic<std::uint64_t> served_in_background{0};  // The last epoch in which no tile was left for its workers.
  };

  struct alignas(kContendedAlignment) Worker {
    const WorkerPool* pool = nullptr;
    Cpu* cpu = nullptr;
    int index = 0;
    SpinBudget budget;
    Clock::time_point background_until;  // Until then it gives way to nothing.
    std::error_code pinning_error;
    std::exception_ptr start_error;
    std::thread thread;

    // Set by keep_from_spinning, and cleared by the worker before it next waits.
    alignas(kContendedAlignment) std::atomic<bool> crowded{false};
    std::atomic<bool> in_task{false};
  };

  void start_workers(const topology::Topology& topology, const topology::Placement& placement,
                     const BackendOptions& options);
  void choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin);
  void serve(Worker& self);
  bool run_phase(Worker& self);
  void stand_by(Worker& self);
  [[nodiscard]] bool is_due_in_background(const Worker& worker) const {
    return background_.epoch() != worker.cpu->served_in_background.load() && !worker.cpu->runs_background.load();
  }
  void run_background_phase(Worker& self);
  void run_background_until(Worker& self, const std::function<bool()>& holds);
  void work_for_background(Worker& self, const Job& job, Deadline deadline);
  void give_way(int worker) override;
  [[nodiscard]] bool is_call_under_way() const;
  void resume_those_aside();
  void let_next_call_begin();
  [[nodiscard]] JobQueue& queue_of(const Job& job) { return job.is_background() ? background_ : jobs_; }
  [[nodiscard]] bool is_replaced(const Worker& worker) const { return replaced_.load() == worker.index; }

  template <class KeepGoing, class Condition>
  void run_tiles(int worker, int thread, const SpinBudget& budget, KeepGoing keep_going, Condition has_other_work);
  template <class KeepWatching>
  void watch_doorbell(KeepWatching keep_watching);
  template <class Condition>
  void look_on_until(int near, Condition holds, Deadline deadline);
  void wait_as_caller(const Job& job, Deadline deadline);
  [[nodiscard]] Deadline next_interruption(const Job& job) const;
  void wait_with_interruptions(Job& job);
  Turn push_when_there_is_room(Job& job);
  void wake_for_tiles();
  void pass_on_need(int worker);
  [[nodiscard]] bool needs_every_worker() const;
  [[nodiscard]] bool can_do_without_replaced() const;
  void recall_if_needed();

  void tiles_published(bool background) override;
  void reservation_due() override;
  void job_done(bool background) override;

  static thread_local const Worker* current_worker_;

  TaskSource& tasks_;
  std::function<void()> while_waiting_;
  std::map<int, Cpu> cpus_;
  std::vector<Worker> workers_;
  std::vector<int> worker_of_cpu_;  // This is empty if the workers are not pinned.
  std::error_code pinning_error_;
  std::uint64_t capacity_;
  std::optional<nanoseconds> fixed_spin_;
  bool spins_ = false;
  std::atomic<bool> shares_cores_{false};
  std::atomic<int> started_{0};
  std::atomic<bool> ready_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> replaced_{kNobody};
  bool fills_every_cpu_ = false;
  std::atomic<int> under_gpu_thread_{kNobody};  // This is the worker on whose core a GPU's thread was last seen.

  Trace trace_;
  JobQueue jobs_;
  JobQueue background_;
  IdleWorkers idle_;
  DoorbellWatch doorbell_;

  // Whether a caller is running the replaced worker's tiles right now.
  alignas(kContendedAlignment) std::atomic<bool> caller_at_work_{false};
  SpinBudget caller_budget_;
  SpinBudget onlooker_budget_;
  WaitPoint helpers_;             // Helpers run tiles while they wait: that caller, and workers inside a task.
  WaitPoint onlookers_;           // Onlookers only wait, so new tiles do not wake them.
  WaitPoint background_waiters_;  // They are apart, so that no other call has to wake them.
  WaitPoint stepped_aside_;
};

// A thread that may not spin, or that has other work, searches the other teams at once. It must never leave the search
// out: all of a team's workers may be inside tasks that wait for this job.
template <class KeepGoing, class Condition>
void WorkerPool::run_tiles(int worker, int thread, const SpinBudget& budget, KeepGoing keep_going,
                           Condition has_other_work) {
  // Teams that were dealt even shares of one token finish within this time of each other. Searching them sooner would
  // only take their lines away from them, at a few microseconds for a large machine.
  static constexpr nanoseconds kPatience = std::chrono::microseconds(20);
  const DefaultFloatMode float_mode;
  jobs_.work(worker, thread, keep_going, [&](const auto& is_over) {
    const Clock::time_point now = Clock::now();
    SpinBudget patience(std::min(kPatience, budget.at(now)));
    WaitPoint::spin(patience, now, [&] { return is_over() || !keep_going() || has_other_work(); });
  });
}

// A watcher that leaves while signals are still expected wakes another worker to take over. The replaced one does not
// count as looking for work, since it may be on its way to sleep, and beside a GPU's thread nothing would recall it.
template <class KeepWatching>
void WorkerPool::watch_doorbell(KeepWatching keep_watching) {
  const auto nap = [this](const auto& is_over, Deadline end) {
    SpinBudget none;
    if (is_own_thread()) idle_.wait(this_worker(), none, is_over, end);
  };
  if (!doorbell_.watch(spins(), keep_watching, nap) || !doorbell_.unwatched()) return;
  const int replaced = replaced_.load();
  idle_.wake_one(replaced != kNobody ? replaced : worker_on_this_core());
}

}  // namespace hostmoe::runtime
