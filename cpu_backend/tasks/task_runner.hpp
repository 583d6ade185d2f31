// Runs the callables of the public TaskQueue on a pool's workers.
//
// A task that runs in order reserves a turn among the pool's jobs. The others go through TaskShards, and run beside the
// jobs. A task may wait for jobs and for other tasks, and most of this class makes sure that such waits end, even when
// there is only one worker.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "cpu_backend/runtime/worker_pool.hpp"
#include "cpu_backend/tasks/task.hpp"
#include "cpu_backend/tasks/task_shards.hpp"

namespace hostmoe::tasks {

class TaskRunner final : public runtime::TaskSource {
 public:
  // The pool is constructed after this object, since its workers ask for tasks from their start. Throws Error for bad
  // options of the queue.
  TaskRunner(runtime::WorkerPool& pool, int workers, const BackendOptions& options);

  // Both wait while the queue is full, unless a worker calls them, and throw Error after shutdown. The caller must
  // release the result.
  Task* enqueue(std::unique_ptr<detail::Callable> callable);
  Task* enqueue_in_order(std::unique_ptr<detail::Callable> callable);

  // This is static because a task's future may outlive its runner.
  static void wait(Task& task);

  // Waits for all the tasks and jobs that have been accepted, except for so many of the newest turns.
  void wait_for_all_but(std::size_t newest);

  void finish() override;

  // From now on, tasks fail instead of beginning.
  void cancel_all() { cancels_all_.store(true); }

 private:
  struct alignas(runtime::kContendedAlignment) WorkerState {
    bool holds_turn = false;

    // The turn that the worker's task is waiting for. The value is stale once that turn has finished.
    std::atomic<Turn> awaited_turn{kNoTurn};
  };

  [[nodiscard]] bool has_task() const override;
  bool run_some(int worker) override;
  [[nodiscard]] bool holds_turn(int worker) const override { return workers_[worker].holds_turn; }
  void await_job(int worker, const runtime::Job& job) override;

  [[nodiscard]] runtime::Workplace& place() const { return pool_.place(); }
  [[nodiscard]] runtime::JobQueue& jobs() const { return place().foreground; }
  std::unique_ptr<Task> make_task(std::unique_ptr<detail::Callable> callable, int near);
  bool run_due_task(int worker, Turn last);
  void run_unless_begun(int worker, Task& task);
  void work_until(int worker, Turn last_needed, const std::function<bool()>& done);
  void await_turn(int worker, Turn turn, const std::function<bool()>& done);
  void await_unordered(int worker, Task& task);
  [[nodiscard]] Turn turn_holding_up(const Task& task) const;
  void announce_awaited(int worker, Turn turn);

  runtime::WorkerPool& pool_;
  std::vector<WorkerState> workers_;
  std::atomic<int> awaiting_tasks_{0};  // How many workers wait, inside a task, for a task on another worker.
  std::atomic<bool> cancels_all_{false};
  TaskShards unordered_;
};

}  // namespace hostmoe::tasks
