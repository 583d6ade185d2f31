// The tasks that may run in any order. A thread always submits to the same shard; a worker takes from all of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cpu_backend/runtime/shard.hpp"

namespace hostmoe::runtime {

class TaskShards {
 public:
  TaskShards(int shards, int capacity, int workers);

  // Throws Error once closed. While its shard is full it waits, or else puts the task in an overflow list.
  void push(Task& task, bool may_wait);

  // Gives one task to `run`, or returns false if there is none.
  template <class Run>
  bool run_one(int worker, Run run) {
    Taker& taker = takers_[worker];
    for (std::size_t tried = 0; tried < sources(); ++tried) {
      Task* task = taker.source < lanes_.size() ? pop_shard(taker) : pop_overflow();
      if (task != nullptr) {
        const TaskName name = task->name();
        run(*task);
        taker.source < lanes_.size() ? let_go(taker) : unlist(name);
      }
      if (task == nullptr || ++taker.streak == kLongestStreak) {
        taker.source = (taker.source + 1) % sources();
        taker.streak = 0;
      }
      if (task != nullptr) return true;
    }
    return false;
  }

  // Around running a task out of turn, so that it counts as unfinished even after a worker has skipped it in its shard.
  void list(TaskName name);
  void unlist(TaskName name);

  [[nodiscard]] bool has_task() const;

  // How many tasks each shard, and last the overflow list, has accepted.
  using Mark = std::vector<Shard::Number>;
  [[nodiscard]] Mark mark();

  // Returns when the tasks before the mark have finished, whatever later ones do.
  void wait_for(const Mark& mark, SpinBudget& budget);

  void close();

 private:
  // A worker moves on after this many, so that a shard which never runs dry cannot starve the others.
  static constexpr int kLongestStreak = 64;
  static constexpr std::uint64_t kNothing = ~std::uint64_t{0};

  struct Lane {
    explicit Lane(int capacity) : shard(capacity) {}

    Shard shard;
    std::atomic<Shard::Number> awaited{kNothing};  // the earliest mark that someone waits for
    WaitPoint progress;
  };

  struct alignas(kContendedAlignment) Taker {
    std::atomic<TaskName> holds{kNothing};  // the task that it runs or is about to take
    std::size_t source = 0;
    int streak = 0;
  };

  [[nodiscard]] std::size_t sources() const { return lanes_.size() + 1; }
  [[nodiscard]] TaskName name_of(std::size_t source, Shard::Number number) const { return number * sources() + source; }
  [[nodiscard]] bool is_before(const Mark& mark, TaskName name) const {
    return name != kNothing && name / sources() < mark[name % sources()];
  }

  void push_overflow(Task& task);
  Task* pop_shard(Taker& taker);
  Task* pop_overflow();
  void let_go(Taker& taker);

  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Taker> takers_;

  // What only tasks bring about, and seldom.
  alignas(kContendedAlignment) std::mutex mutex_;
  std::deque<Task*> overflow_;
  Shard::Number overflowed_ = 0;
  std::multiset<TaskName> listed_;  // unfinished, though perhaps in no shard and no worker's hands
  bool closed_ = false;
  alignas(kContendedAlignment) std::atomic<bool> has_overflow_{false};
  WaitPoint unlisted_;
};

}  // namespace hostmoe::runtime
