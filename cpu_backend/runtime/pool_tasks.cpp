// WorkerPool: submitting and running tasks.
#include "cpu_backend/runtime/worker_pool.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

// In place of the runner of a task that no turn can hold up, whatever its worker waits for beneath it.
constexpr int kWithinTurn = kNobody - 1;

}  // namespace

// For those who wait for tasks. They may be on the core of the worker that they wait for, and so cannot learn a budget.
nanoseconds WorkerPool::brief_spin(int near) const {
  if (fixed_spin_ || !spins_) return fixed_spin_.value_or(nanoseconds());
  return near == kNobody ? SpinBudget::kLeast : SpinBudget::kContextSwitch;
}

// Nor may that worker spin against them. Their turns on its core are too short for it to notice by itself.
std::unique_ptr<Task> WorkerPool::make_task(std::unique_ptr<detail::Callable> callable, int near) {
  if (near != kNobody && spins_ && !fixed_spin_ && !workers_[near].crowded.load() && !is_own_thread()) {
    workers_[near].crowded.store(true);
  }
  return std::make_unique<Task>(std::move(callable), this, brief_spin(near));
}

Task* WorkerPool::enqueue(std::unique_ptr<detail::Callable> callable) {
  const int near = worker_on_this_core();
  std::unique_ptr<Task> task = make_task(std::move(callable), near);
  tasks_.push(*task, !is_own_thread());  // a worker must not wait for room, since it may be the one to make it
  idle_.wake_one(near);
  return task.release();
}

Task* WorkerPool::enqueue_in_order(std::unique_ptr<detail::Callable> callable) {
  std::unique_ptr<Task> task = make_task(std::move(callable), worker_on_this_core());
  while (!jobs_.try_push(*task, is_own_thread() ? JobQueue::kUnbounded : capacity_)) wait_for_room();
  recall_if_needed();
  return task.release();
}

void WorkerPool::wait(Task& task) {
  Worker* self = current_worker_;
  if (task.done()) return;
  if (self == nullptr || !task.belongs_to(self->pool)) return task.wait();
  if (task.turn() == 0) return self->pool->await_unordered(*self, task);
  self->pool->await_turn(*self, task.turn(), [&task] { return task.done(); });
}

// The worker runs the task itself if nobody has begun it, or else all workers could end up waiting for queued tasks.
void WorkerPool::await_unordered(Worker& self, Task& task) {
  tasks_.list(task.name());
  run_unless_begun(self, task);
  tasks_.unlist(task.name());

  // Whoever waits for a task also waits for the turn that holds it up. In the task whose turn it is, that is a cycle.
  awaiting_tasks_.fetch_add(1);
  for (Turn known = 0; true;) {
    work_until(self, 0, [&] { return task.done() || turn_holding_up(task) != known; });
    known = turn_holding_up(task);
    if (task.done() || (self.holds_turn && known != 0)) break;
    if (!self.holds_turn) announce_awaited(self, known);
  }
  awaiting_tasks_.fetch_sub(1);
  if (!task.done()) throw Error("a task that runs in order cannot wait for one whose layer call comes after it");
}

// 0 if there is none. The task must have begun.
Turn WorkerPool::turn_holding_up(const Task& task) const {
  if (task.runner() == kWithinTurn) return 0;
  const Turn turn = workers_[task.runner()].awaited_turn.load();
  return turn > jobs_.finished() && !task.done() ? turn : 0;
}

void WorkerPool::announce_awaited(Worker& self, Turn turn) {
  self.awaited_turn.store(turn);
  if (awaiting_tasks_.load() > 0) helpers_.notify_all();
}

void WorkerPool::wait_for_all_but(std::size_t newest) {
  if (is_own_thread()) throw Error("a task cannot wait for its own queue: wait for futures instead");
  const TaskShards::Mark mark = tasks_.mark();
  const Turn accepted = jobs_.accepted();
  if (accepted > newest) wait_for_turn(accepted - newest);
  SpinBudget budget(brief_spin(worker_on_this_core()));
  tasks_.wait_for(mark, budget);
}

void WorkerPool::finish_tasks() {
  tasks_.close();
  jobs_.close_to_tasks();
  const Turn accepted = jobs_.accepted();
  SpinBudget none;
  tasks_.wait_for(tasks_.mark(), none);
  onlookers_.sleep([&] { return jobs_.finished() >= accepted; });
}

// One of each kind, so that neither starves the other.
bool WorkerPool::run_any_task(Worker& self) {
  const bool ran_in_order = run_due_task(self, JobQueue::kUnbounded);
  const bool ran_unordered = tasks_.run_one(self.index, [&](Task& task) {
    pass_on_need(self.index);
    run_unless_begun(self, task);
    task.release();
  });
  return ran_in_order || ran_unordered;
}

bool WorkerPool::run_due_task(Worker& self, Turn last) {
  Task* task = jobs_.take_due_task(last);
  if (task == nullptr) return false;
  pass_on_need(self.index);
  self.holds_turn = true;
  run_unless_begun(self, *task);
  task->release();
  self.holds_turn = false;
  jobs_.end_turn();
  return true;
}

void WorkerPool::run_unless_begun(Worker& self, Task& task) {
  if (task.try_run(self.holds_turn ? kWithinTurn : self.index) && awaiting_tasks_.load() > 0) helpers_.notify_all();
}

// A submitter wakes nobody while some worker is looking for work. That worker may be about to spend an hour on
// something else, so it first hands on whatever is left.
void WorkerPool::pass_on_need(int near) {
  if (idle_.any_asleep() && (jobs_.has_due_task() || tasks_.has_task() || doorbell_.unwatched())) idle_.wake_one(near);
}

void WorkerPool::task_due() {
  idle_.wake_one(worker_on_this_core());
  helpers_.notify_all();
}

}  // namespace hostmoe::runtime
