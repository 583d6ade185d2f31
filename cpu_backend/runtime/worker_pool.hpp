// The threads that run jobs and tasks, as the rest of the library sees them. This class starts and stops them, submits
// jobs and waits for those. worker.hpp says what a worker does, and workplace.hpp who wakes it.
#pragma once

#include <deque>
#include <map>
#include <system_error>
#include <thread>

#include "cpu_backend/runtime/crew.hpp"
#include "cpu_backend/runtime/worker.hpp"
#include "hostmoe/options.hpp"
#include "topology/placement.hpp"

namespace hostmoe::runtime {

class WorkerPool {
 public:
  // The pool reads the options for waiting and the queue's capacity. The topology must outlive only the constructor,
  // and the TaskSource and the IdleWork must outlive the pool.
  WorkerPool(const topology::Topology& topology, const topology::Placement& placement, const BackendOptions& options,
             TaskSource& tasks, IdleWork* idle_work = nullptr);
  ~WorkerPool() { shut_down(); }

  // All three throw Error after shutdown. None throws the job's own error: see Job::rethrow.
  void run(Job& job);     // Ends when the job is done. If BackendOptions::while_waiting throws, that cancels it.
  void submit(Job& job);  // Waits only while the queue is full, but acts like run in a task that holds a turn.
  void post(Job& job);    // Never waits, so the caller must bound the number of its jobs itself.

  // While a thread leads it, that thread's `run` gives foreground jobs to the crew.
  [[nodiscard]] Crew make_crew(int size) { return {place_, crew_seats_, size}; }

  // A task keeps to the deadline only for a background job.
  void wait(const Job& job, Deadline deadline = {});

  // A thread that prepares background work calls this between short steps. It sleeps while a call is under way, but for
  // a few milliseconds at most.
  void step_aside();

  // Neither waits. See JobQueue.
  void cancel(Job& job) { queue_of(job).cancel(job); }
  void cancel_all() {
    place_.foreground.cancel_all();
    place_.background.cancel_all();
  }

  // These wait for the turns up to that one, or for all that have been accepted. A worker must not call them.
  void wait_for_turn(Turn turn);
  void wait_for_jobs() { wait_for_turn(place_.foreground.accepted()); }

  [[nodiscard]] Trace& trace() { return place_.trace; }
  [[nodiscard]] const IdleWorkers& idle_workers() const { return place_.idle; }

  // Announces that so many more signals will come. Until all have, one idle worker watches the doorbell instead of
  // sleeping. A pool has one doorbell, which must stay valid until shutdown.
  void expect(Doorbell& doorbell, int signals);

  // A thread that drives a GPU calls this. If every CPU has a worker, it replaces one from now on. See StandIn.
  void leave_core_to_this_thread();

  // Finishes all that was accepted, then ends the threads. One thread at a time may call it, and never a worker.
  void shut_down();

  [[nodiscard]] bool is_own_thread() const { return this_worker() != kNobody; }
  [[nodiscard]] int worker_count() const { return place_.idle.count(); }

  // How many threads can be inside tiles at once: the workers, and a caller while the worker that it has replaced
  // finishes a tile.
  [[nodiscard]] int max_threads() const { return worker_count() + 1; }

  // Why a worker could not be confined to its CPUs, if one could not.
  [[nodiscard]] std::error_code pinning_error() const { return pinning_error_; }

  [[nodiscard]] bool spins() const { return learns_spin_ || fixed_spin_ > nanoseconds(); }

  // See Backend::share_cores. A spin budget that the user has fixed takes precedence.
  void share_cores(bool shared) {
    if (!fixed_spin_ && place_.shares_cores.load() != shared) place_.shares_cores.store(shared);
  }

  // The rest of the public functions are for the TaskSource. `near` is as in StandIn.

  [[nodiscard]] Workplace& place() { return place_; }
  [[nodiscard]] Worker& worker(int index) { return workers_[index]; }

  // The index of the calling thread, or kNobody if it is not one of this pool's workers.
  [[nodiscard]] int this_worker() const;

  // Queues a reservation and returns its turn. Any thread but a worker first waits while the queue is full.
  Turn reserve_turn(Reservation& reservation) { return push_when_there_is_room(reservation); }

  // Keeps the worker on the calling thread's core from spinning for a while. A thread that enqueues tasks runs in
  // bursts that are too short for that worker to notice as pre-emption.
  void keep_from_spinning(int near) {
    if (near != kNobody && learns_spin_ && !is_own_thread()) workers_[near].note_crowding();
  }

  // How long a thread should spin when it waits for a task. It may share a core with the worker that runs the task, in
  // which case spinning only delays the task, so the length is short and is not learnt.
  [[nodiscard]] nanoseconds spin_for_task(int near) const {
    if (!learns_spin_) return fixed_spin_.value_or(nanoseconds());
    return near == kNobody ? SpinBudget::kLeast : SpinBudget::kContextSwitch;
  }

 private:
  class WaitingCaller;

  void choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin);
  [[nodiscard]] JobQueue& queue_of(const Job& job) {
    return job.is_background() ? place_.background : place_.foreground;
  }
  [[nodiscard]] Deadline next_interruption(const Job& job) const;
  Turn push_when_there_is_room(Job& job);

  Workplace place_;
  std::map<int, SharedCpu> cpus_;
  std::deque<Worker> workers_;
  CrewSeats crew_seats_;
  std::vector<std::thread> threads_;
  std::function<void()> while_waiting_;
  std::uint64_t capacity_;
  std::error_code pinning_error_;
  std::optional<nanoseconds> fixed_spin_;
  bool learns_spin_ = false;
  bool fills_every_cpu_ = false;
  alignas(kContendedAlignment) SpinBudget caller_budget_;
  SpinBudget onlooker_budget_;
};

}  // namespace hostmoe::runtime
