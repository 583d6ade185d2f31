// A callable on its way through the queue, shared by the queue and one future.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "cpu_backend/runtime/fork_guard.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "hostmoe/task_queue.hpp"

namespace hostmoe::runtime {

class WorkerPool;

// Says where and when a task that runs in no order was accepted.
using TaskName = std::uint64_t;

class Task {
 public:
  // The pool may be gone before the future is, so waiting needs nothing of it: the pointer is only compared.
  Task(std::unique_ptr<detail::Callable> callable, const WorkerPool* pool, nanoseconds spin)
      : callable_(std::move(callable)), pool_(pool), spin_(spin) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task() { delete sleepers_.load(); }

  // Returns false if another thread has begun it.
  bool try_run(int worker);

  // For a thread that is not one of the pool's workers.
  void wait();

  // The queue and the future each call it once.
  void release() {
    if (owners_.fetch_sub(1) == 1) delete this;
  }

  // Hands the exception over, so that it ends on the thread that handles it and not on a worker.
  void rethrow() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  [[nodiscard]] bool done() const { return done_.load(); }
  [[nodiscard]] Turn turn() const { return turn_; }  // 0 if it runs in no order
  [[nodiscard]] TaskName name() const { return name_; }
  [[nodiscard]] int runner() const { return runner_.load(); }
  void set_name(TaskName name) { name_ = name; }
  void set_turn(Turn turn) { turn_ = turn; }
  [[nodiscard]] bool belongs_to(const WorkerPool* pool) const { return pool == pool_; }
  [[nodiscard]] detail::Callable& callable() const { return *callable_; }
  [[nodiscard]] const ForkGuard& origin() const { return origin_; }

 private:
  std::unique_ptr<detail::Callable> callable_;
  const WorkerPool* pool_;
  nanoseconds spin_;
  Turn turn_ = 0;
  TaskName name_ = 0;
  std::exception_ptr error_;
  std::atomic<WaitPoint*> sleepers_{nullptr};  // made by the first to sleep, so finishing wakes only those it concerns
  ForkGuard origin_;
  std::atomic<std::int16_t> runner_{kNobody};
  std::atomic<std::uint8_t> owners_{2};
  std::atomic<bool> done_{false};
};

}  // namespace hostmoe::runtime
