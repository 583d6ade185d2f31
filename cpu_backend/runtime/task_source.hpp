// All that the workers know of tasks, which are the callables that users enqueue. cpu_backend/tasks implements it.
#pragma once

#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::runtime {

class TaskSource {
 public:
  // Idle workers ask this while they spin, so it must be cheap. It may return true when there is no task, but never
  // false when there is one. It must read sequentially consistent atomics, as the condition of a WaitPoint does.
  [[nodiscard]] virtual bool has_task() const = 0;

  // Runs a task or two on the calling worker, or returns false if there is none.
  virtual bool run_some(int worker) = 0;

  // Whether the worker is inside a task that runs in order. No job with a later turn can start until that task returns.
  [[nodiscard]] virtual bool holds_turn(int worker) const = 0;

  // Waits inside a task until the job is done. Throws Error if that could never happen.
  virtual void await_job(int worker, const Job& job) = 0;

  // Refuses further tasks, and waits for those that were accepted. They may still submit jobs.
  virtual void finish() = 0;

 protected:
  ~TaskSource() = default;
};

}  // namespace hostmoe::runtime
