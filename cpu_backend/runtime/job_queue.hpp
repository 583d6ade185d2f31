// Runs jobs one after another, in order of submission, on whichever threads ask for tiles. The queue has no thread of
// its own: the thread that finishes a phase's last tile starts the next phase, or the next job.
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
  // The queue tells its listener of each change after its own state shows it, so a thread that the listener wakes will
  // see the change.
  class Listener {
   public:
    virtual void tiles_published() = 0;
    virtual void reservation_due() = 0;
    virtual void job_done() = 0;

   protected:
    ~Listener() = default;
  };

  static constexpr std::uint64_t kUnbounded = std::numeric_limits<std::uint64_t>::max();

  JobQueue(std::span<const topology::Partition> partitions, Listener& listener);

  // Returns the job's turn, or kNoTurn if `capacity` turns are unfinished. Throws Error once the queue is closed.
  Turn try_push(Job& job, std::uint64_t capacity = kUnbounded);

  // Starts a job at once. Only the worker that holds a reservation may call this, and it must see the job done before
  // it ends the turn.
  void push_within_turn(Job& job);

  // Both refuse later pushes. What was accepted still runs.
  void close_to_reservations();
  void close();

  // The latest turn that was given out, and the latest that has ended.
  [[nodiscard]] Turn accepted() const { return accepted_.load(); }
  [[nodiscard]] Turn finished() const { return finished_.load(); }
  [[nodiscard]] std::uint64_t unfinished() const {
    const Turn done = finished();
    return accepted() - done;
  }

  // This number changes whenever there are new tiles.
  [[nodiscard]] std::uint64_t epoch() const { return epoch_.load(); }

  // Runs tiles of the current phase, beginning with that worker's own, until none is left, the epoch changes or
  // `keep_going` says no.
  //
  // A phase ends with its tiles, not with its threads, so a worker that has not begun delays nobody. One that has begun
  // reports its tiles only when it leaves a team, which saves a contended write for each tile. If it is pre-empted
  // before that, the phase waits for it.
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

  // Whether a reservation's turn has come and nobody has taken it. Turns after `last` do not count.
  [[nodiscard]] bool has_due_reservation(Turn last = kUnbounded) const {
    const Turn due = due_.load();
    return due != kNoTurn && due <= last;
  }

  // Of several threads that try at once, one gets that reservation and the others get null. That thread must call
  // end_turn when it is finished.
  Reservation* take_due_reservation(Turn last);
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

  // These are written only between phases. A thread that holds a tile may read them, since the phase cannot end without
  // that thread.
  Job* current_ = nullptr;
  std::vector<int> tile_counts_;

  alignas(kContendedAlignment) std::atomic<std::uint64_t> epoch_{0};
  std::atomic<Turn> due_{kNoTurn};

  alignas(kContendedAlignment) std::mutex mutex_;
  Job* newest_ = nullptr;
  bool closed_to_reservations_ = false;
  bool closed_ = false;
  std::atomic<Turn> accepted_{kNoTurn};
  std::atomic<Turn> finished_{kNoTurn};
};

}  // namespace hostmoe::runtime
