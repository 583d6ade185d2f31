// The callers' side of WorkerPool: submitting jobs, and working while waiting for them.
#include "cpu_backend/runtime/worker_pool.hpp"

namespace hostmoe::runtime {

// Waits without running tiles. On a worker's core, spinning would only hold that worker up.
template <class Condition>
void WorkerPool::look_on_until(int near, Condition holds, Deadline deadline) {
  recall_if_needed();
  SpinBudget none;
  onlookers_.wait(
      near == kNobody ? onlooker_budget_ : none, holds, [] {}, deadline);
}

// A thread that is not a worker, for as long as it waits for a job. If it is on a worker's core and no other caller is
// at work, it replaces that worker. Otherwise it only looks on.
class WorkerPool::WaitingCaller {
 public:
  explicit WaitingCaller(WorkerPool& pool) : pool_(pool), near_(pool.worker_on_this_core()) {
    at_work_ = near_ != kNobody && !pool_.caller_at_work_.exchange(true);
    if (at_work_ && pool_.replaced_.load() != near_) {
      if (const int released = pool_.replaced_.exchange(near_); released != kNobody) pool_.idle_.wake(released);
    }
  }

  WaitingCaller(const WaitingCaller&) = delete;
  WaitingCaller& operator=(const WaitingCaller&) = delete;

  ~WaitingCaller() {
    if (at_work_) {
      // The replaced worker would have looked at the doorbell. Without this look, blocking calls that follow each other
      // could keep a stream waiting for ever.
      pool_.watch_doorbell([] { return false; });
      pool_.caller_at_work_.store(false);
      pool_.resume_those_aside();
    }
    pool_.recall_if_needed();
  }

  template <class Condition>
  void stay_until(Condition holds, Deadline deadline = {}) {
    if (!at_work_) return pool_.look_on_until(near_, holds, deadline);
    work_until([&] { return holds() || has_passed(deadline); }, deadline);
  }

 private:
  template <class Condition>
  void work_until(Condition done, Deadline deadline) {
    SpinBudget none;
    while (!done()) {
      const std::uint64_t seen = pool_.jobs_.epoch();
      pool_.run_tiles(
          near_, pool_.max_threads() - 1, pool_.caller_budget_, [&] { return !done(); }, [] { return false; });
      // While the replaced worker is awake it needs this core, perhaps to finish a tile, so the caller must not spin.
      const bool alone = pool_.idle_.asleep(near_);
      pool_.helpers_.wait(
          alone ? pool_.caller_budget_ : none,
          [&] { return done() || pool_.jobs_.epoch() != seen || (alone && !pool_.idle_.asleep(near_)); }, [] {},
          deadline);
    }
  }

  NoThreadCancel no_cancel_;
  WorkerPool& pool_;
  int near_;
  bool at_work_ = false;
};

void WorkerPool::run(Job& job) {
  const int worker = this_worker();
  if (worker == kNobody) {
    if (job.is_background()) {
      post(job);
      wait(job, next_interruption(job));
    } else {
      WaitingCaller caller(*this);
      jobs_.push(job);
      caller.stay_until([&job] { return job.done(); }, next_interruption(job));
    }
    return wait_with_interruptions(job);
  }
  if (job.is_background()) {
    post(job);
    return wait(job);
  }
  if (tasks_.holds_turn(worker)) {
    jobs_.push_within_turn(job);
    return run_tiles_until(
        worker, [&job] { return job.done(); }, Awaited::turn);
  }
  post(job);
  tasks_.await_job(worker, job);
}

// A short job that has begun is not interrupted, which spares a single token the clock and the timers.
Deadline WorkerPool::next_interruption(const Job& job) const {
  constexpr std::chrono::milliseconds kBetweenInterruptions{50};  // A person takes this for at once.
  if (!while_waiting_) return std::nullopt;
  const bool is_short = !job.is_background() && !jobs_.holds_back(job) && job.longest_tile() < kBetweenInterruptions;
  return is_short ? Deadline() : Clock::now() + kBetweenInterruptions;
}

// The program's function may block, so the caller holds no worker's place meanwhile. In between it
// works on its own job, even if a tile makes it late, but on no other.
void WorkerPool::wait_with_interruptions(Job& job) {
  while (!job.done()) {
    const NoThreadCancel no_cancel;
    try {
      while_waiting_();
    } catch (...) {
      cancel(job);
      wait(job);
      throw;
    }
    if (job.is_background() || jobs_.holds_back(job)) {
      wait(job, next_interruption(job));
    } else {
      WaitingCaller(*this).stay_until([&job] { return job.done(); }, next_interruption(job));
    }
  }
}

void WorkerPool::submit(Job& job) {
  const int worker = this_worker();
  if (worker != kNobody && tasks_.holds_turn(worker) && !job.is_background()) return run(job);
  push_when_there_is_room(job);
}

Turn WorkerPool::reserve_turn(Reservation& reservation) { return push_when_there_is_room(reservation); }

// A worker does not wait for room, since it may be the only thread that can make any.
Turn WorkerPool::push_when_there_is_room(Job& job) {
  JobQueue& queue = queue_of(job);
  const std::uint64_t ticket = queue.take_ticket();
  const auto has_room = [&] { return queue.has_room_for(ticket, capacity_); };
  if (!is_own_thread() && !has_room())
    job.is_background() ? background_waiters_.sleep(has_room) : WaitingCaller(*this).stay_until(has_room);
  const Turn turn = queue.push(job, true);
  recall_if_needed();
  return turn;
}

void WorkerPool::post(Job& job) {
  queue_of(job).push(job);
  recall_if_needed();
}

// Only workers run background tiles, so that a caller is never in the middle of one when its own job is done.
void WorkerPool::wait(const Job& job, Deadline deadline) {
  const auto is_done = [&job] { return job.done(); };
  if (is_done()) return;
  const int worker = this_worker();
  if (job.is_background())
    return worker != kNobody ? work_for_background(workers_[worker], job, deadline)
                             : background_waiters_.sleep(is_done, deadline);
  if (worker != kNobody) return tasks_.await_job(worker, job);
  wait_as_caller(job, deadline);
}

// A tile cannot be left half done, so the caller begins none that could outlast the deadline. Until the job's turn has
// come, the tiles are those of other jobs, and may be of any length.
void WorkerPool::wait_as_caller(const Job& job, Deadline deadline) {
  const auto is_done = [&job] { return job.done(); };
  if (!deadline) return WaitingCaller(*this).stay_until(is_done);
  const nanoseconds tile = job.longest_tile();
  if (!jobs_.holds_back(job) && tile < *deadline - Clock::now())
    WaitingCaller(*this).stay_until(is_done, *deadline - tile);
  if (!is_done()) look_on_until(worker_on_this_core(), is_done, deadline);
}

void WorkerPool::wait_for_turn(Turn turn) {
  const auto done = [&] { return jobs_.finished() >= turn; };
  if (!done()) WaitingCaller(*this).stay_until(done);
}

void WorkerPool::expect(Doorbell& doorbell, int signals) {
  doorbell_.expect(doorbell, signals);
  // A load may have recalled that worker, and a graph's replay does not tell where the GPU's thread is now.
  if (int nobody = kNobody; under_gpu_thread_.load() != kNobody && replaced_.load() == kNobody && !needs_every_worker())
    replaced_.compare_exchange_strong(nobody, under_gpu_thread_.load());
  // One worker would be enough to watch, but all should be awake when the signal comes. A watcher that naps may be the
  // replaced worker, and nobody else can watch until it has woken.
  if (doorbell_.napping()) idle_.wake_all(worker_on_this_core());
  if (doorbell_.unwatched()) wake_for_tiles();
  recall_if_needed();
}

void WorkerPool::leave_core_to_this_thread() {
  constexpr int kFewestWorkers = 3;  // Of two, one that gets half of its CPU is still worth having.
  const int near = worker_on_this_core();
  if (!fills_every_cpu_ || worker_count() < kFewestWorkers || near == kNobody || is_own_thread()) return;
  if (under_gpu_thread_.load() != near) under_gpu_thread_.store(near);
  if (replaced_.load() != near && !needs_every_worker()) const WaitingCaller for_a_moment(*this);
}

// Only a stream's rounds do without it. A submitted call, which holds a ticket, is no sign that a thread is waiting for
// a GPU. And tasks may be waiting for the very stream that needs a worker.
bool WorkerPool::can_do_without_replaced() const {
  if (under_gpu_thread_.load() == kNobody || jobs_.has_tickets_out()) return false;
  return std::ranges::any_of(workers_,
                             [this](const Worker& worker) { return !is_replaced(worker) && !worker.in_task.load(); });
}

// The background always needs every worker, because a load's tiles may not leave their NUMA node.
bool WorkerPool::needs_every_worker() const {
  const bool has_calls = jobs_.unfinished() > 0 || doorbell_.expecting();
  return (background_.unfinished() > 0 || (has_calls && !can_do_without_replaced())) && !caller_at_work_.load();
}

// Every change that can make needs_every_worker true must be followed by this call.
void WorkerPool::recall_if_needed() {
  if (const int replaced = replaced_.load(); replaced != kNobody && needs_every_worker()) idle_.wake(replaced);
}

void WorkerPool::keep_from_spinning(int near) {
  if (near != kNobody && spins_ && !fixed_spin_ && !workers_[near].crowded.load() && !is_own_thread()) {
    workers_[near].crowded.store(true);
  }
}

nanoseconds WorkerPool::spin_for_task(int near) const {
  if (fixed_spin_ || !spins_) return fixed_spin_.value_or(nanoseconds());
  return near == kNobody ? SpinBudget::kLeast : SpinBudget::kContextSwitch;
}

}  // namespace hostmoe::runtime
