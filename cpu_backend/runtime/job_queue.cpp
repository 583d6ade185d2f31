#include "cpu_backend/runtime/job_queue.hpp"

#include <utility>

namespace hostmoe::runtime {

void JobQueue::reset(Job& job) {
  job.next_ = nullptr;
  job.error_ = nullptr;
  job.turn_ = kNoTurn;
  job.failed_.store(false, std::memory_order_relaxed);
  job.done_.store(false, std::memory_order_relaxed);
}

Turn JobQueue::try_push(Job& job, std::uint64_t capacity) {
  Turn turn = kNoTurn;
  {
    const std::lock_guard lock(mutex_);
    if (closed_ || (closed_to_reservations_ && job.is_reservation_)) throw_shut_down();
    if (unfinished() >= capacity) return kNoTurn;
    reset(job);
    turn = job.turn_ = accepted_.fetch_add(1) + 1;
    if (turn > finished() + 1) {
      newest_ = newest_->next_ = &job;
      return turn;
    }
    newest_ = current_ = &job;
  }
  advance(job);
  return turn;
}

void JobQueue::push_within_turn(Job& job) {
  reset(job);
  job.next_ = std::exchange(current_, &job);
  advance(job);
}

void JobQueue::close_to_reservations() {
  const std::lock_guard lock(mutex_);
  closed_to_reservations_ = true;
}

void JobQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

Reservation* JobQueue::take_due_reservation(Turn last) {
  Turn due = due_.load();
  const bool taken = due != kNoTurn && due <= last && due_.compare_exchange_strong(due, kNoTurn);
  return taken ? static_cast<Reservation*>(current_) : nullptr;
}

void JobQueue::end_turn() {
  if (retire(*current_)) advance(*current_);
}

void JobQueue::run(TileId tile) {
  Job& job = shares_.job();
  if (job.failed_.load(std::memory_order_relaxed)) return;
  try {
    job.run_tile(tile);
  } catch (...) {
    record_failure(job);
  }
}

void JobQueue::record_failure(Job& job) {
  if (!job.failed_.exchange(true)) job.error_ = std::current_exception();
}

// One thread at a time gets here: the one that found the queue empty, that ended a phase, or that holds a
// reservation.
void JobQueue::advance(Job& job) {
  for (Job* next = &job; begin_phase(*next);) next = current_;
}

// Returns whether this thread must go on advancing, which it must if it has published nothing for others to finish.
bool JobQueue::begin_phase(Job& job) {
  if (job.is_reservation_) {
    due_.store(job.turn_);
    listener_.reservation_due();
    return false;
  }
  Phase phase;
  bool has_phase = false;
  try {
    has_phase = !job.failed_.load() && job.next_phase(phase);
  } catch (...) {
    record_failure(job);
  }
  if (!has_phase) return retire(job);
  if (phase.runs == 0) return true;
  shares_.deal(phase, job);
  listener_.tiles_published();
  return false;
}

// Returns whether another job is waiting, which this thread must then start.
bool JobQueue::retire(Job& job) {
  job.on_end(job.error_);
  bool has_next = false;
  {
    const std::lock_guard lock(mutex_);
    current_ = job.next_;
    // A job without a turn ran within a reservation, which is current again and goes on.
    const Turn turn = job.turn_;
    has_next = turn != kNoTurn && current_ != nullptr;
    job.done_.store(true);  // The owner may destroy the job from here on.
    if (turn != kNoTurn) finished_.store(turn);
  }
  listener_.job_done();
  return has_next;
}

}  // namespace hostmoe::runtime
