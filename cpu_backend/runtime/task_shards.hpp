// The tasks that may run in any order. A thread always submits to the same shard; a worker takes from all of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu_backend/runtime/shard.hpp"

namespace hostmoe::runtime {

class TaskShards {
 public:
  TaskShards(int shards, int capacity, int workers);

  [[nodiscard]] Shard& shard_of_this_thread();

  // Gives one task to `run`, or returns false if there is none.
  template <class Run>
  bool run_one(int worker, Run run) {
    Taker& taker = takers_[worker];
    for (std::size_t tried = 0; tried < lanes_.size(); ++tried) {
      Lane& lane = *lanes_[taker.lane];
      bool announced = false;
      Task* task = lane.shard.try_pop([&](Shard::Number number) {
        taker.holds.store(name_of(taker.lane, number));
        if (std::exchange(announced, true)) lane.progress.notify_all();
      });
      if (task != nullptr) run(*task);
      if (announced) {
        taker.holds.store(kNothing);
        lane.progress.notify_all();
      }
      if (task == nullptr || ++taker.streak == kLongestStreak) {
        taker.lane = (taker.lane + 1) % lanes_.size();
        taker.streak = 0;
      }
      if (task != nullptr) return true;
    }
    return false;
  }

  [[nodiscard]] bool has_task() const;

  // How many tasks each shard has accepted.
  using Mark = std::vector<Shard::Number>;
  [[nodiscard]] Mark mark() const;

  // Returns when the tasks before the mark have finished, whatever later ones do.
  void wait_for(const Mark& mark);

  void close();

 private:
  // A worker moves on after this many, so that a shard which never runs dry cannot starve the others.
  static constexpr int kLongestStreak = 64;
  static constexpr std::uint64_t kNothing = ~std::uint64_t{0};

  struct Lane {
    explicit Lane(int capacity) : shard(capacity) {}

    Shard shard;
    WaitPoint progress;
  };

  struct alignas(kContendedAlignment) Taker {
    std::atomic<std::uint64_t> holds{kNothing};  // the name of the task that it runs or is about to take
    std::size_t lane = 0;
    int streak = 0;
  };

  [[nodiscard]] std::uint64_t name_of(std::size_t lane, Shard::Number number) const {
    return number * lanes_.size() + lane;
  }

  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Taker> takers_;
};

}  // namespace hostmoe::runtime
