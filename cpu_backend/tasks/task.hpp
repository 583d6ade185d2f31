// A callable on its way through the queue, shared by the queue and one future.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "cpu_backend/runtime/fork_guard.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "hostmoe/task_queue.hpp"

namespace hostmoe::tasks {

using runtime::Clock;
using runtime::kContendedAlignment;
using runtime::kNobody;
using runtime::kNoTurn;
using runtime::nanoseconds;
using runtime::SpinBudget;
using runtime::Turn;
using runtime::WaitPoint;

class TaskRunner;

// Identifies a task that runs in no order, by its shard and its number there.
using TaskName = std::uint64_t;

class Task {
 public:
  // The runner may be gone before the future is, so waiting needs nothing of it: the pointer is only compared.
  Task(std::unique_ptr<detail::Callable> callable, const TaskRunner* runner, nanoseconds spin)
      : callable_(std::move(callable)), runner_(runner), spin_(spin) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task() { delete sleepers_.load(); }

  // Runs the task, or fails it if it is cancelled. Returns false if another thread has begun it.
  bool try_run(int worker, bool is_cancelled);

  // Only waits. The runner's own workers must use TaskRunner::wait, since they may have to run the task themselves.
  void wait();

  // The queue and the future each call this once, and the second call deletes the task.
  void release() {
    if (owners_.fetch_sub(1) == 1) delete this;
  }

  // A task that a waiting worker has run stays in its shard for a while. Its result need not.
  void release_with_result() {
    if (done()) {
      callable_.reset();
      error_ = nullptr;
    }
    release();
  }

  // Hands the exception over, so that it ends on the thread that handles it and not on a worker.
  void rethrow() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  [[nodiscard]] bool done() const { return done_.load(); }
  [[nodiscard]] Turn turn() const { return turn_; }  // This is kNoTurn if it runs in no order.
  [[nodiscard]] TaskName name() const { return name_; }
  [[nodiscard]] int worker() const { return worker_.load(); }
  void set_name(TaskName name) { name_ = name; }
  void set_turn(Turn turn) { turn_ = turn; }
  [[nodiscard]] bool belongs_to(const TaskRunner* runner) const { return runner == runner_; }
  [[nodiscard]] detail::Callable& callable() const { return *callable_; }
  [[nodiscard]] const runtime::ForkGuard& origin() const { return origin_; }

 private:
  std::unique_ptr<detail::Callable> callable_;
  const TaskRunner* runner_;
  nanoseconds spin_;
  Turn turn_ = kNoTurn;
  TaskName name_ = 0;
  std::exception_ptr error_;

  // The first thread that sleeps on this task allocates this. Most tasks never need one, and finishing wakes nobody
  // else.
  std::atomic<WaitPoint*> sleepers_{nullptr};
  runtime::ForkGuard origin_;
  std::atomic<std::int16_t> worker_{kNobody};
  std::atomic<std::uint8_t> owners_{2};
  std::atomic<bool> done_{false};
};

}  // namespace hostmoe::tasks
