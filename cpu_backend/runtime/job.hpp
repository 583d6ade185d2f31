// Work for the JobQueue: phases that follow each other, each a number of tiles that run in parallel.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {

class Task;

// In place of a worker's index.
inline constexpr int kNobody = -1;

// A place in the order of a JobQueue.
using Turn = std::uint64_t;

[[noreturn]] inline void throw_shut_down() { throw Error("the backend has been shut down"); }

struct Phase {
  std::span<int> tiles;     // for each partition; all 0 until the job sets them
  bool local_only = false;  // forbids workers that have run out of tiles to take another partition's
};

struct TileId {
  int partition = 0;
  int index = 0;
  int thread = 0;             // below WorkerPool::thread_slots(); tiles that run at the same time have different values
  std::optional<int> next{};  // the index that this thread will probably run next
};

// The submitter owns the job and keeps it alive until it is done. It may then be submitted again.
class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  [[nodiscard]] bool done() const { return done_.load(); }
  [[nodiscard]] Turn turn() const { return turn_; }

  // Once done: throws the first exception of its phases or tiles, if there was one.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  // The rest is called by the queue, or by a job that wraps this one.

  // Describes the next phase, or returns false to end the job. No tile of any job runs meanwhile.
  virtual bool next_phase(Phase& phase) = 0;

  // An exception skips the tiles that have not begun, and ends the job.
  virtual void run_tile(TileId tile) = 0;

  // Runs just before the job counts as done, with its first exception or null. It may submit other jobs.
  virtual void on_end(const std::exception_ptr& /*error*/) noexcept {}

 private:
  friend class JobQueue;

  Job* next_ = nullptr;
  Task* task_ = nullptr;  // if the job only keeps that task's place
  Turn turn_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> done_{true};
};

}  // namespace hostmoe::runtime
