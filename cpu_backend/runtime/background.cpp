// The part of WorkerPool that runs background jobs, and lets the others overtake them.
//
// A background tile is never interrupted. It calls give_way between its steps, and the worker then runs the other
// queue's tiles on top of it. So the two queues' jobs must share no scratch memory.
#include "cpu_backend/runtime/worker_pool.hpp"

namespace hostmoe::runtime {
namespace {

// Calls that never pause still leave the background a tenth of the time, so that a load ends.
constexpr std::chrono::milliseconds kLongestPause{9};
constexpr std::chrono::milliseconds kOwnTime{1};

}  // namespace

// It runs at least one tile, so that tasks cannot starve it. The worker's next task may take an hour, so if there are
// tiles when it leaves, it wakes the other workers of its CPU.
void WorkerPool::run_background_phase(Worker& self) {
  Cpu& cpu = *self.cpu;
  if (cpu.runs_background.exchange(true)) return;
  const std::uint64_t due = background_.epoch();
  bool has_left = false;
  const DefaultFloatMode float_mode;
  background_.work_for_a_tile_at_least(self.index, [&] { return !(has_left = has_left || tasks_.has_task()); });
  if (!has_left) cpu.served_in_background.store(due);
  cpu.runs_background.store(false);
  if (!is_due_in_background(self)) return;
  for (const int worker : cpu.workers) idle_.wake(worker);
}

// Runs the tiles of the background's present phase, and leaves the rest once the condition holds.
void WorkerPool::run_background_until(Worker& self, const std::function<bool()>& holds) {
  const DefaultFloatMode float_mode;
  background_.work(self.index, self.index, std::not_fn(std::cref(holds)), [](const auto& /*is_over*/) {});
}

void WorkerPool::give_way(int worker) {
  Worker& self = workers_[worker];
  watch_doorbell([] { return false; });
  // A caller that waits behind a task needs no core, and that task may be waiting for the background.
  const auto is_under_caller = [&] { return is_replaced(self) && caller_at_work_.load() && !jobs_.is_reserved(); };
  const auto is_overtaken = [&] { return jobs_.is_running_job() || is_under_caller(); };
  if (!is_overtaken()) return;
  const Clock::time_point start = Clock::now();
  if (start < self.background_until) return;

  const auto is_overdue = [&] { return Clock::now() - start > kLongestPause; };
  while (is_overtaken() && !is_overdue()) {
    if (is_under_caller()) {
      SpinBudget none;
      idle_.wait(
          worker, none, [&] { return !is_under_caller(); }, start + kLongestPause);
      // The caller has woken this worker from its own core, and has yet to return. The scheduler may ignore a yield.
      std::this_thread::sleep_for(std::chrono::microseconds(1));
      continue;
    }
    const std::uint64_t seen = jobs_.epoch();
    bool has_left_tiles = false;
    const auto keep_going = [&] { return !(has_left_tiles = has_left_tiles || is_under_caller() || is_overdue()); };
    run_tiles(worker, worker, self.budget, keep_going, [] { return false; });
    if (has_left_tiles) continue;  // The caller may leave without them.
    helpers_.wait(self.budget, [&] { return jobs_.epoch() != seen || !jobs_.is_running_job() || is_under_caller(); });
  }
  if (is_overdue()) self.background_until = Clock::now() + kOwnTime;
}

// A call is under way until its caller has left, since that needs a core too.
bool WorkerPool::is_call_under_way() const {
  return jobs_.is_running_job() || (caller_at_work_.load() && !jobs_.is_reserved());
}

void WorkerPool::resume_those_aside() {
  stepped_aside_.notify_all_if([this] { return !is_call_under_way(); });
}

// The thread that will make the next call, or notice it, may be waiting for this CPU, and only a yield lets it in
// before our time slice ends. But beside a thread that spins, each yield costs us a whole slice. So we yield only while
// calls keep coming, and stop for a while if that takes long on a core where no worker can have been the reason.
void WorkerPool::let_next_call_begin() {
  constexpr std::chrono::milliseconds kNextCallExpectedFor{50};
  thread_local SpinBudget courtesy(SpinBudget::kLeast);
  const Clock::time_point start = Clock::now();
  const bool is_serving = start < jobs_.last_start() + kNextCallExpectedFor || doorbell_.expecting();
  if (!is_serving || courtesy.at(start) == nanoseconds()) return;
  const bool is_beside_worker = worker_on_this_core() != kNobody;
  std::this_thread::yield();
  const Clock::time_point end = Clock::now();
  if (!is_beside_worker && end - start > SpinBudget::kPreempted) courtesy.back_off(end, end - start);
}

void WorkerPool::step_aside() {
  thread_local Clock::time_point own_until;
  if (is_own_thread()) return;
  let_next_call_begin();
  if (!is_call_under_way()) return;
  const Clock::time_point start = Clock::now();
  if (start < own_until) return;
  const NoPreemptingOnWaking polite;  // The caller that wakes this thread has yet to return.
  stepped_aside_.sleep([this] { return !is_call_under_way(); }, start + kLongestPause);
  if (has_passed(start + kLongestPause)) own_until = Clock::now() + kOwnTime;
}

// The task may hold the turn of the other queue, and its worker may be the only one.
void WorkerPool::work_for_background(Worker& self, const Job& job, Deadline deadline) {
  const auto is_over = [&] { return job.done() || has_passed(deadline); };
  while (!is_over()) {
    const std::uint64_t seen = background_.epoch();
    run_background_until(self, is_over);
    helpers_.sleep([&] { return job.done() || background_.epoch() != seen; }, deadline);
  }
}

}  // namespace hostmoe::runtime
