// Runs jobs one after another, in order of submission, on whichever threads ask for tiles. The queue has no thread of
// its own: the thread that finishes a phase's last tile starts the next phase, or the next job.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <mutex>

#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/tile_shares.hpp"
#include "cpu_backend/runtime/trace.hpp"
#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::runtime {

class JobQueue {
 public:
  // The queue tells its listener of each change after its own state shows it, so a thread that the listener wakes will
  // see the change.
  class Listener {
   public:
    virtual void tiles_published(bool background) = 0;
    virtual void reservation_due() = 0;
    virtual void job_done(bool background) = 0;

   protected:
    ~Listener() = default;
  };

  static constexpr std::uint64_t kUnbounded = std::numeric_limits<std::uint64_t>::max();

  // Only the queue of background jobs has an `overtaking`.
  JobQueue(std::span<const topology::Seat> seats, Listener& listener, Trace& trace, Overtaking overtaking = {})
      : listener_(listener), trace_(trace), overtaking_(std::move(overtaking)), shares_(seats) {}

  // Returns the job's turn. Throws Error once the queue is closed. Only crews run the tiles of a job that is for a
  // crew, and they run no others, so it must have no phase that is local_only.
  enum class Push { plain, with_ticket, for_crew };
  Turn push(Job& job, Push how = Push::plain);

  // A job that counts against the queue's capacity takes a ticket first, and so waits its turn for room. Pushing gives
  // the ticket back in the end, whatever happens.
  [[nodiscard]] std::uint64_t take_ticket() { return tickets_taken_.fetch_add(1); }
  [[nodiscard]] bool has_room_for(std::uint64_t ticket, std::uint64_t capacity) const {
    return ticket < tickets_returned_.load() + capacity;
  }
  [[nodiscard]] bool has_tickets_out() const { return tickets_returned_.load() < tickets_taken_.load(); }

  // A job that has not begun ends here and now, and one that has at its next step. Any thread may call this.
  void cancel(Job& job);

  // Has all jobs end at their next step, also those that are pushed later.
  void cancel_all();

  // Starts a job at once. Only the worker that holds a reservation may call this, and it must see the job done before
  // it ends the turn.
  void push_within_turn(Job& job);

  // Shutdown refuses reservations first, since the tasks that were accepted may still push jobs, and then all pushes.
  enum class Refuses { nothing, reservations, everything };
  void close(Refuses refuses);

  // The latest turn that was given out, and the latest that has ended.
  [[nodiscard]] Turn accepted() const { return accepted_.load(); }
  [[nodiscard]] Turn finished() const { return finished_.load(); }
  [[nodiscard]] std::uint64_t unfinished() const {
    const Turn done = finished();
    return accepted() - done;
  }

  // Whether a job that has been pushed is still waiting behind another.
  [[nodiscard]] bool holds_back(const Job& job) const { return job.turn() > finished() + 1; }

  // Whether more tiles will come, or the job will end, without any task having to run.
  [[nodiscard]] bool is_running_job() const { return unfinished() > 0 && !is_reserved_.load(); }

  // Whether the queue stands still for a task. It does not while that task's own job runs.
  [[nodiscard]] bool is_reserved() const { return is_reserved_.load(); }

  // Whether the present phase may have tiles that only the workers of one node can take.
  [[nodiscard]] bool has_local_tiles() const { return unfinished() > 0 && shares_.current().local_only != 0; }

  // When the latest job that had any tiles began.
  [[nodiscard]] Clock::time_point last_start() const { return last_start_.load(std::memory_order_relaxed); }

  [[nodiscard]] Epoch epoch() const { return shares_.current().epoch; }

  // Whether there is a later phase than that one, and it is not a crew's.
  [[nodiscard]] bool has_news_for_workers(Epoch served) const {
    const Deal deal = shares_.current();
    return deal.epoch != served && deal.for_crew == 0;
  }
  [[nodiscard]] bool is_serving_crew() const { return shares_.current().for_crew != 0; }

  // Whose runs a thread begins with, and its TileId::thread.
  struct Taker {
    int worker;
    int thread;
    bool is_in_crew = false;
  };

  // Runs tiles of the current phase, beginning with that worker's own, and returns the phase's epoch when none is left
  // for it. Before each tile it asks `must_stop(has_run_tile)`. If that ever says yes, it returns nothing, and the
  // thread has to come back to this phase.
  //
  // A phase ends with its tiles, not with its threads, so a worker that has not begun delays nobody. One that has begun
  // reports its tiles only when it leaves a team, which saves a contended write for each tile. If it is pre-empted
  // before that, the phase waits for it.
  //
  // Before it searches the other teams, the thread spins for a moment, if its budget allows and it is in no hurry. It
  // must never leave the search out: all of a team's workers may be inside tasks that wait for this job.
  template <class MustStop, class Condition = std::false_type>
  std::optional<Epoch> work(Taker taker, const SpinBudget& budget, MustStop must_stop, Condition is_in_hurry = {}) {
    // Teams that were dealt even shares of one token finish within this time of each other. Searching them sooner would
    // only take their lines away from them, at a few microseconds for a large machine.
    constexpr nanoseconds kPatience = std::chrono::microseconds(20);
    const DefaultFloatMode float_mode;
    const Deal deal = shares_.current();
    if ((deal.for_crew != 0) != taker.is_in_crew) return Epoch{deal.epoch};
    bool has_run_tile = false;
    bool has_stopped = false;
    const auto stops = [&] {
      has_stopped = has_stopped || must_stop(has_run_tile);
      return has_stopped;
    };
    for (int visit = 0; visit < shares_.teams(); ++visit) {
      if (visit == 1) {
        const Clock::time_point now = Clock::now();
        SpinBudget patience(std::min(kPatience, budget.at(now)));
        WaitPoint::spin(patience, now, [&] { return epoch() != deal.epoch || stops() || is_in_hurry(); });
      }
      if (visit > 0 && (epoch() != deal.epoch || stops() || unfinished() == 0)) break;
      const int team = shares_.team_to_visit(taker.worker, visit);
      int finished = 0;
      for (TileId tile{.thread = taker.thread}; !stops() && shares_.claim(deal, team, taker.worker, tile); ++finished) {
        run(tile);
        has_run_tile = true;
      }
      if (finished > 0 && shares_.report(deal, team, finished)) {
        advance(shares_.job());
        break;
      }
    }
    return has_stopped ? std::nullopt : std::optional(Epoch{deal.epoch});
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
  [[nodiscard]] bool is_background() const { return overtaking_ != nullptr; }
  void run(TileId tile);
  void advance(Job& job);
  bool begin_phase(Job& job);
  bool retire(Job& job);
  void reset(Job& job) const;
  static void record_failure(Job& job);

  Listener& listener_;
  Trace& trace_;
  Overtaking overtaking_;
  TileShares shares_;

  alignas(kContendedAlignment) std::atomic<Turn> due_{kNoTurn};
  std::atomic<bool> is_reserved_{false};

  // These describe the present phase. Tiles read them only while there is a trace.
  alignas(kContendedAlignment) const char* phase_name_ = nullptr;
  std::optional<Clock::time_point> phase_start_;
  std::atomic<Clock::time_point> last_start_{Clock::time_point::min()};

  // The thread that ends a job touches only these, which fit one cache line.
  alignas(kContendedAlignment) std::mutex mutex_;
  Job* current_ = nullptr;  // This is written only between phases.
  std::atomic<Turn> accepted_{kNoTurn};
  std::atomic<Turn> finished_{kNoTurn};

  alignas(kContendedAlignment) Job* newest_ = nullptr;  // This means nothing while no turn is unfinished.
  Refuses refuses_ = Refuses::nothing;
  std::atomic<bool> cancels_all_{false};
  std::atomic<std::uint64_t> tickets_taken_{0};
  std::atomic<std::uint64_t> tickets_returned_{0};
};

}  // namespace hostmoe::runtime
