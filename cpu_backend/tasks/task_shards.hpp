// The tasks that may run in any order. A thread always submits to the same shard; a worker takes from all of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cpu_backend/tasks/shard.hpp"

namespace hostmoe::tasks {

class TaskShards {
 public:
  TaskShards(int shards, int capacity, int workers);

  // While the thread's shard is full, this waits if `may_wait` is set, and otherwise puts the task in an overflow list.
  // Throws Error once the shards are closed.
  void push(Task& task, bool may_wait);

  // Gives one task to `run`, or returns false if there is none.
  template <class Run>
  bool run_one(int worker, Run run) {
    Taker& taker = takers_[worker];
    for (std::size_t tried = 0; tried < index_count(); ++tried) {
      Task* task = taker.shard_index < shards_.size() ? pop_shard(taker) : pop_overflow();
      if (task != nullptr) {
        const TaskName name = task->name();
        run(*task);
        taker.shard_index < shards_.size() ? let_go(taker) : unlist(name);
      }
      if (task == nullptr || ++taker.streak == kLongestStreak) {
        taker.shard_index = (taker.shard_index + 1) % index_count();
        taker.streak = 0;
      }
      if (task != nullptr) return true;
    }
    return false;
  }

  // A worker that runs a task which is still in its shard calls these before and after. The task then counts as
  // unfinished even when another worker has taken it from the shard and skipped it.
  void list(TaskName name);
  void unlist(TaskName name);

  [[nodiscard]] bool has_task() const;

  // How many tasks each shard, and last the overflow list, has accepted.
  using Mark = std::vector<Shard::Number>;
  [[nodiscard]] Mark mark();

  // Returns when the tasks before the mark have finished, whatever later ones do.
  void wait_for(const Mark& mark, SpinBudget& budget);

  // Returns the mark behind all tasks. It allocates nothing, since destructors call it.
  const Mark& close();

 private:
  // A worker moves on after this many, so that a shard which never runs dry cannot starve the others.
  static constexpr int kLongestStreak = 64;
  static constexpr std::uint64_t kNothing = ~std::uint64_t{0};

  struct AwaitableShard {
    explicit AwaitableShard(int capacity) : shard(capacity) {}

    Shard shard;
    std::atomic<Shard::Number> awaited{kNothing};  // This is the earliest mark that a thread waits for.
    WaitPoint progress;
  };

  // A worker's place in the search for tasks. A shard index is that of a shard, or one past the last for the overflow
  // list.
  struct alignas(kContendedAlignment) Taker {
    std::atomic<TaskName> holds{kNothing};  // The worker is running this task, or about to take it.
    std::size_t shard_index = 0;
    int streak = 0;
  };

  [[nodiscard]] std::size_t index_count() const { return shards_.size() + 1; }
  [[nodiscard]] TaskName name_of(std::size_t shard_index, Shard::Number number) const {
    return number * index_count() + shard_index;
  }
  [[nodiscard]] bool is_before(const Mark& mark, TaskName name) const {
    return name != kNothing && name / index_count() < mark[name % index_count()];
  }

  void fill(Mark& mark);
  void push_overflow(Task& task);
  Task* pop_shard(Taker& taker);
  Task* pop_overflow();
  void let_go(Taker& taker);

  std::vector<std::unique_ptr<AwaitableShard>> shards_;
  std::vector<Taker> takers_;

  // The rest is needed only when tasks enqueue or await other tasks, which is rare enough for a lock.
  alignas(kContendedAlignment) std::mutex mutex_;
  std::deque<Task*> overflow_;
  Shard::Number overflowed_ = 0;
  std::multiset<TaskName> listed_;  // These are unfinished, though no shard or Taker may show it.
  bool closed_ = false;
  Mark last_mark_;
  alignas(kContendedAlignment) std::atomic<bool> has_overflow_{false};
  WaitPoint unlisted_;
};

}  // namespace hostmoe::tasks
