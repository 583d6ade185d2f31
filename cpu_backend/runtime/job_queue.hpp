// Runs jobs one after another, in order of submission, on whichever threads ask for tiles. It has no thread of its
// own: whoever finishes a phase's last tile starts the next phase or job. A task can take a turn among the jobs.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <mutex>
#include <vector>

#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/tile_shares.hpp"
#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::runtime {

class JobQueue {
 public:
  // Told of each change after the queue's state shows it, so that it can wake those who wait for it.
  class Listener {
   public:
    virtual void tiles_published() = 0;
    virtual void task_due() = 0;
    virtual void job_done() = 0;

   protected:
    ~Listener() = default;
  };

  static constexpr std::uint64_t kUnbounded = std::numeric_limits<std::uint64_t>::max();

  JobQueue(std::span<const topology::Partition> partitions, Listener& listener);

  // Both return false if `capacity` turns are unfinished, and throw Error once the queue is closed to them.
  bool try_push(Job& job, std::uint64_t capacity = kUnbounded);
  bool try_push(Task& task, std::uint64_t capacity);

  // For the task whose turn it is: starts a job within that turn, which must be done before the task goes on.
  void push_within_turn(Job& job);

  // What was accepted still runs.
  void close_to_tasks();
  void close();

  // Turns count from 1.
  [[nodiscard]] Turn accepted() const { return accepted_.load(); }
  [[nodiscard]] Turn finished() const { return finished_.load(); }
  [[nodiscard]] std::uint64_t unfinished() const {
    const Turn done = finished();
    return accepted() - done;
  }

  // Changes whenever there are new tiles.
  [[nodiscard]] std::uint64_t epoch() const { return epoch_.load(); }

  // Runs tiles of the current phase, that worker's share first, until none is left, the epoch changes or `keep_going`
  // says no. A phase ends with its tiles, not with its threads: one that sleeps or is pre-empted between tiles delays
  // nobody.
  template <class KeepGoing>
  void work(int worker, int thread, KeepGoing keep_going) {
    const std::uint64_t began = epoch();
    for (int visit = 0; visit < shares_.teams() && epoch() == began; ++visit) {
      const int team = shares_.team_to_visit(worker, visit);
      int finished = 0;
      for (TileId tile{.thread = thread}; keep_going() && shares_.claim(team, worker, tile); ++finished) run(tile);
      if (finished > 0 && shares_.report(team, finished)) return advance();
    }
  }

  [[nodiscard]] bool has_due_task(Turn last = kUnbounded) const {
    const Turn due = due_.load();
    return due != 0 && due <= last;
  }

  // The task whose turn has come, unless that turn is after `last`. Whoever gets it runs it and calls end_turn.
  Task* take_due_task(Turn last);
  void end_turn();

 private:
  void run(TileId tile);
  void advance();
  bool begin_phase(Job& job);
  bool publish(const Phase& phase);
  bool retire(Job& job);
  static void reset(Job& job);
  static void record_failure(Job& job);

  Listener& listener_;
  TileShares shares_;

  // Written only between phases. A thread that holds a tile may read them, since the phase cannot end without it.
  Job* current_ = nullptr;
  std::vector<int> tile_counts_;

  alignas(kContendedAlignment) std::atomic<std::uint64_t> epoch_{0};
  std::atomic<Turn> due_{0};

  alignas(kContendedAlignment) std::mutex mutex_;
  Job* newest_ = nullptr;
  bool closed_to_tasks_ = false;
  bool closed_ = false;
  std::atomic<Turn> accepted_{0};
  std::atomic<Turn> finished_{0};
};

}  // namespace hostmoe::runtime
