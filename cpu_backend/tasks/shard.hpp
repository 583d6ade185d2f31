// A bounded queue of tasks for any number of threads at both ends. It takes no lock, so only a full one makes anybody
// sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu_backend/runtime/wait_point.hpp"
#include "cpu_backend/tasks/task.hpp"

namespace hostmoe::tasks {

// Tasks are numbered from 0 in the order of their arrival, and number n passes through cell n modulo the capacity.
class Shard {
 public:
  using Number = std::uint64_t;
  enum class Push { accepted, full, closed };

  explicit Shard(int capacity) : cells_(capacity), wake_interval_(std::bit_floor(std::max<Number>(capacity / 2, 1))) {
    for (Number number = 0; number < cells_.size(); ++number) cells_[number].state.store(free_for(number));
  }

  // `label` gets the task's number before any other thread can see the task.
  template <class Label>
  Push try_push(Task& task, Label label) {
    for (Number number = accepted_.load(); (number & kClosed) == 0;) {
      Cell& cell = cell_of(number);
      if (cell.state.load() < free_for(number)) return Push::full;
      if (!claim(accepted_, number)) continue;
      label(number);
      cell.task = &task;
      cell.state.store(holding(number));
      return Push::accepted;
    }
    return Push::closed;
  }

  // Returns null if the shard is empty. `announce` gets the task's number before the task counts as taken. It may first
  // get the numbers of tasks that other threads then win.
  template <class Announce>
  Task* try_pop(Announce announce) {
    for (Number number = taken_.load(); cell_of(number).state.load() >= holding(number);) {
      announce(number);
      if (!claim(taken_, number)) continue;
      Cell& cell = cell_of(number);
      Task* task = cell.task;
      cell.state.store(free_for(number + cells_.size()));
      // Submitters are woken by the last task of each interval, and by any earlier one whose cell was still in use when
      // that last one was taken.
      if ((number | (wake_interval_ - 1)) < taken_.load()) room_.notify_all();
      return task;
    }
    return nullptr;
  }

  void wait_for_room() {
    room_.sleep([this] {
      const Number number = accepted_.load();
      return (number & kClosed) != 0 || cell_of(number).state.load() >= free_for(number);
    });
  }

  // Closing is part of the count, so no task can slip in after it.
  void close() {
    accepted_.fetch_or(kClosed);
    room_.notify_all();
  }

  // This may return true when there is no task, but never false when there is one.
  [[nodiscard]] bool has_task() const {
    const Number number = taken_.load();
    return cells_[number % cells_.size()].state.load() >= holding(number);
  }

  [[nodiscard]] Number accepted() const { return accepted_.load() & ~kClosed; }
  [[nodiscard]] Number taken() const { return taken_.load(); }

 private:
  static constexpr Number kClosed = Number{1} << (std::numeric_limits<Number>::digits - 1);

  // Threads collide only when tasks come every few hundred nanoseconds. Passing the counter's cache line back and forth
  // would then cost more than the tasks, so the loser leaves it to the winner for a moment.
  static bool claim(std::atomic<Number>& counter, Number& number) {
    if (counter.compare_exchange_strong(number, number + 1)) return true;
    for (const auto end = Clock::now() + SpinBudget::kContextSwitch; Clock::now() < end;) runtime::relax_cpu();
    number = counter.load();
    return false;
  }

  // A cell's state only ever rises.
  static Number free_for(Number number) { return 2 * number; }
  static Number holding(Number number) { return 2 * number + 1; }

  struct Cell {
    std::atomic<Number> state;
    Task* task = nullptr;
  };
  Cell& cell_of(Number number) { return cells_[number % cells_.size()]; }

  std::vector<Cell> cells_;
  Number wake_interval_;  // Sleeping submitters are woken once in so many tasks, instead of for every free cell.
  alignas(kContendedAlignment) std::atomic<Number> accepted_{0};
  alignas(kContendedAlignment) std::atomic<Number> taken_{0};
  WaitPoint room_;
};

}  // namespace hostmoe::tasks
