// The two limits on background work: how long it gives way to calls, and how many workers do it on one CPU.
#pragma once

#include "cpu_backend/runtime/workplace.hpp"

namespace hostmoe::runtime {

// Calls that never pause still leave each thread a tenth of the time for the background, so that a load ends.
class BackgroundShare {
 public:
  // Calls `pause` with the time at which it must return, unless the thread has just paused for that long.
  template <class Pause>
  void give_way(Pause pause) {
    constexpr std::chrono::milliseconds kLongestPause{9};
    constexpr std::chrono::milliseconds kOwnTime{1};
    const Clock::time_point start = Clock::now();
    if (start < own_until_) return;
    pause(start + kLongestPause);
    if (has_passed(start + kLongestPause)) own_until_ = Clock::now() + kOwnTime;
  }

 private:
  Clock::time_point own_until_;
};

// Of the workers that share a CPU, one at a time runs background tiles. More would be no faster, and a caller on that
// CPU would have to sit out a time slice of each.
class alignas(kContendedAlignment) SharedCpu {
 public:
  void add(int worker) { workers_.push_back(worker); }

  [[nodiscard]] bool has_tiles_to_take(const JobQueue& background) const {
    return background.epoch() != served_.load() && !is_taken_.load();
  }

  // The worker leaves for a task, but only after one tile, so that tasks cannot starve the background. That task may
  // take an hour, so if any tiles are left, the worker wakes the others.
  void run_tiles(Workplace& place, int worker) {
    if (is_taken_.exchange(true)) return;
    const auto must_stop = [&](bool has_run_tile) { return has_run_tile && place.tasks.has_task(); };
    if (const auto epoch = place.background.work({worker, worker}, no_spin, must_stop)) served_.store(*epoch);
    is_taken_.store(false);
    if (!has_tiles_to_take(place.background)) return;
    for (const int other : workers_) place.idle.wake(other);
  }

 private:
  std::vector<int> workers_;
  std::atomic<bool> is_taken_{false};
  std::atomic<Epoch> served_{0};  // This is the last phase that had no tile left for these workers.
};

}  // namespace hostmoe::runtime
