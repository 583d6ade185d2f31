// A job is the unit of work in the JobQueue. It is a series of phases, and a phase is a number of tiles that may run in
// parallel. The runtime knows nothing else about it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>

#include "cpu_backend/runtime/spin_budget.hpp"
#include "cpu_backend/runtime/trace.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::runtime {

// Stands for a worker's index where there is no such worker.
inline constexpr int kNobody = -1;

// A place in the order of a JobQueue. Turns count from 1.
using Turn = std::uint64_t;
inline constexpr Turn kNoTurn = 0;

[[noreturn]] inline void throw_shut_down() { throw Error(ErrorKind::shut_down, "the backend has been shut down"); }

inline Error cancelled_error() { return {ErrorKind::cancelled, "it was cancelled"}; }

inline constexpr int kLongestRun = 4095;

// A phase's tiles are numbered in runs of equal length, so a job should make them about equally costly. Each run is
// dealt to one worker, in the workers' order. Fewer runs than workers are spread evenly, as by topology::share_start.
struct Phase {
  int runs = 0;                // This is at most the number of workers. A phase without runs is passed over.
  int run_length = 1;          // This is from 1 to kLongestRun.
  bool local_only = false;     // Forbids a worker to take tiles that were dealt to another NUMA node.
  const char* name = "phase";  // This is for the trace.

  [[nodiscard]] int tiles() const { return runs * run_length; }
};

struct TileId {
  int index = 0;

  // Tiles that run at the same time have different values here, all below WorkerPool::max_threads(). A job uses it to
  // pick scratch memory.
  int thread = 0;

  // The index of the tile that this thread will probably run next, so that a job can prefetch for it.
  std::optional<int> next{};
};

// Lets more urgent work run on the calling worker, and returns when the background may go on.
using Overtaking = std::function<void(int worker)>;

// The submitter owns the job and keeps it alive until it is done. It may then be submitted again.
class Job {
 public:
  // Background jobs have a queue of their own. They run in order among themselves, and any other job overtakes them.
  explicit Job(bool background = false) : is_background_(background) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  [[nodiscard]] bool done() const { return done_.load(); }

  [[nodiscard]] bool is_background() const { return is_background_; }
  [[nodiscard]] bool is_for_crew() const { return is_for_crew_; }
  [[nodiscard]] Clock::time_point accepted_at() const { return accepted_at_; }
  [[nodiscard]] Clock::time_point started_at() const { return started_at_; }

  // A tile should call this every millisecond or so. It throws if the job has been cancelled, and in a background job
  // it may run other jobs' tiles on this thread.
  void between_steps(int thread) const {
    if (cancelled_.load(std::memory_order_relaxed)) throw cancelled_error();
    if (overtaking_ != nullptr) (*overtaking_)(thread);
  }

  // A job that a task runs within its own turn has kNoTurn.
  [[nodiscard]] Turn turn() const { return turn_; }

  // Throws the first exception of the job's phases or tiles, if there was one. The job must be done.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // A generous guess at how long one tile can take. Any thread may ask while the job runs.
  [[nodiscard]] virtual nanoseconds longest_tile() const { return nanoseconds::max(); }

  // The functions below are called by the queue, or by a job that wraps this one.

  // The trace asks for these just before on_end, and only while it is on.
  [[nodiscard]] virtual const char* name() const { return "job"; }
  [[nodiscard]] virtual Trace::Subject subject() const { return {}; }

  // Describes the next phase, or returns false to end the job. No tile of any job of its queue runs meanwhile.
  virtual bool next_phase(Phase& phase) = 0;

  // An exception skips the tiles that have not begun, and ends the job.
  virtual void run_tile(TileId tile) = 0;

  // Runs just before the job counts as done, with its first exception or null. It may submit other jobs.
  virtual void on_end(const std::exception_ptr& /*error*/) noexcept {}

 private:
  friend class JobQueue;
  friend class Reservation;

  Job* next_ = nullptr;
  Job* previous_ = nullptr;  // This is null unless the job is waiting behind another.
  bool is_reservation_ = false;
  bool is_background_;
  bool holds_ticket_ = false;
  bool is_for_crew_ = false;
  Turn turn_ = kNoTurn;
  Turn last_turn_ = kNoTurn;  // Its end also ends the turns of cancelled jobs that were behind it.
  Clock::time_point accepted_at_;
  Clock::time_point started_at_;
  const Overtaking* overtaking_ = nullptr;
  std::exception_ptr error_;
  std::atomic<bool> cancelled_{false};
  std::atomic<bool> failed_{false};
  std::atomic<bool> done_{true};
};

// A turn without phases. When it comes, the queue stands still until a worker has taken the reservation, done whatever
// it was for, and ended the turn. This is how a task runs in order among the jobs.
class Reservation : public Job {
 public:
  Reservation() { is_reservation_ = true; }

 private:
  [[nodiscard]] const char* name() const final { return "task"; }
  bool next_phase(Phase& /*phase*/) final { return false; }
  void run_tile(TileId /*tile*/) final {}
};

}  // namespace hostmoe::runtime
