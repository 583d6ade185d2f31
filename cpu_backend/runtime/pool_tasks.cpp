// WorkerPool: submitting and running tasks.
#include "cpu_backend/runtime/worker_pool.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::runtime {

// A submitter and a worker on one core must not spin against each other: each may be waiting for the other.
std::unique_ptr<Task> WorkerPool::make_task(std::unique_ptr<detail::Callable> callable, int near) {
  nanoseconds spin = fixed_spin_.value_or(nanoseconds());
  if (spins_ && !fixed_spin_) {
    spin = near == kNobody ? SpinBudget::kLeast : SpinBudget::kContextSwitch;
    if (near != kNobody && !workers_[near].crowded.load() && !is_own_thread()) workers_[near].crowded.store(true);
  }
  return std::make_unique<Task>(std::move(callable), this, spin);
}

Task* WorkerPool::enqueue(std::unique_ptr<detail::Callable> callable) {
  const int near = worker_on_this_core();
  std::unique_ptr<Task> task = make_task(std::move(callable), near);
  Shard& shard = tasks_.shard_of_this_thread();
  while (true) {
    const Shard::Push outcome = shard.try_push(task.get());
    if (outcome == Shard::Push::accepted) break;
    if (outcome == Shard::Push::closed) throw_shut_down();
    // A worker must not wait for room, since it may be the one to make it.
    if (Worker* self = this_worker()) {
      run_task(*self, *task);
      return task.release();
    }
    shard.wait_for_room();
  }
  idle_.wake_one(near);
  return task.release();
}

Task* WorkerPool::enqueue_in_order(std::unique_ptr<detail::Callable> callable) {
  std::unique_ptr<Task> task = make_task(std::move(callable), worker_on_this_core());
  while (!jobs_.try_push(*task, is_own_thread() ? JobQueue::kUnbounded : capacity_)) wait_for_room();
  recall_if_needed();
  return task.release();
}

// A worker runs the task itself if nobody has begun it, or else all workers could end up waiting for queued tasks.
void WorkerPool::wait(Task& task) {
  Worker* self = current_worker_;
  if (task.done()) return;
  if (self == nullptr || !task.belongs_to(self->pool)) return task.wait();
  if (task.turn() == 0) return self->pool->run_or_await(*self, task);
  self->pool->work_until(*self, task.turn(), [&task] { return task.done(); });
}

void WorkerPool::wait_for_all_but(std::size_t newest) {
  if (is_own_thread()) throw Error("a task cannot wait for its own queue: wait for futures instead");
  const TaskShards::Mark mark = tasks_.mark();
  const Turn accepted = jobs_.accepted();
  if (accepted > newest) wait_for_turn(accepted - newest);
  tasks_.wait_for(mark);
}

void WorkerPool::finish_tasks() {
  tasks_.close();
  jobs_.close_to_tasks();
  const Turn accepted = jobs_.accepted();
  tasks_.wait_for(tasks_.mark());
  onlookers_.sleep([&] { return jobs_.finished() >= accepted; });
}

bool WorkerPool::run_any_task(Worker& self) {
  return run_due_task(self, JobQueue::kUnbounded) || tasks_.run_one(self.index, [&](Task& task) {
    pass_on_need(self.index);
    run_task(self, task);
  });
}

bool WorkerPool::run_due_task(Worker& self, Turn last) {
  Task* task = jobs_.take_due_task(last);
  if (task == nullptr) return false;
  pass_on_need(self.index);
  self.holds_turn = true;
  run_task(self, *task);
  self.holds_turn = false;
  jobs_.end_turn();
  return true;
}

void WorkerPool::run_task(Worker& self, Task& task) {
  run_or_await(self, task);
  task.release();
}

void WorkerPool::run_or_await(Worker& self, Task& task) {
  if (!task.try_run()) return work_until(self, 0, [&task] { return task.done(); });
  helpers_.notify_all();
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
