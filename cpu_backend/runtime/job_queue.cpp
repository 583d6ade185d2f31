#include "cpu_backend/runtime/job_queue.hpp"

#include <utility>

namespace hostmoe::runtime {

void JobQueue::reset(Job& job) const {
  job.next_ = job.previous_ = nullptr;
  job.error_ = nullptr;
  job.turn_ = kNoTurn;
  job.holds_ticket_ = job.is_for_crew_ = false;
  job.overtaking_ = is_background() ? &overtaking_ : nullptr;
  job.started_at_ = job.accepted_at_ = Clock::now();
  job.cancelled_.store(cancels_all_.load(), std::memory_order_relaxed);
  job.failed_.store(false, std::memory_order_relaxed);
  job.done_.store(false, std::memory_order_relaxed);
}

Turn JobQueue::push(Job& job, Push how) {
  const bool with_ticket = how == Push::with_ticket;
  std::unique_lock lock(mutex_);
  if (refuses_ >= (job.is_reservation_ ? Refuses::reservations : Refuses::everything)) {
    if (with_ticket) tickets_returned_.fetch_add(1);
    lock.unlock();
    listener_.job_done(is_background());
    throw_shut_down();
  }
  reset(job);
  job.holds_ticket_ = with_ticket;
  job.is_for_crew_ = how == Push::for_crew;
  const Turn turn = job.turn_ = job.last_turn_ = accepted_.fetch_add(1) + 1;
  if (turn > finished() + 1) {
    job.previous_ = newest_;
    newest_ = newest_->next_ = &job;
    return turn;
  }
  newest_ = current_ = &job;
  lock.unlock();
  advance(job);
  return turn;
}

void JobQueue::push_within_turn(Job& job) {
  {
    const std::lock_guard lock(mutex_);
    reset(job);
    job.next_ = std::exchange(current_, &job);
    is_reserved_.store(false);
  }
  advance(job);
}

void JobQueue::cancel(Job& job) {
  if (job.done()) return;
  const std::exception_ptr error = std::make_exception_ptr(cancelled_error());
  {
    const std::lock_guard lock(mutex_);
    job.cancelled_.store(true);
    Job* before = std::exchange(job.previous_, nullptr);
    if (before == nullptr) return;
    before->next_ = job.next_;
    if (job.next_ != nullptr) job.next_->previous_ = before;
    before->last_turn_ = job.last_turn_;
    if (newest_ == &job) newest_ = before;
    if (job.holds_ticket_) tickets_returned_.fetch_add(1);
  }
  job.started_at_ = Clock::now();
  job.on_end(job.error_ = error);
  job.done_.store(true);
  listener_.job_done(is_background());
}

void JobQueue::cancel_all() {
  const std::lock_guard lock(mutex_);
  cancels_all_.store(true);
  for (Job* job = current_; job != nullptr; job = job->next_) job->cancelled_.store(true);
}

void JobQueue::close(Refuses refuses) {
  const std::lock_guard lock(mutex_);
  refuses_ = std::max(refuses_, refuses);
}

Reservation* JobQueue::take_due_reservation(Turn last) {
  Turn due = due_.load();
  const bool taken = due != kNoTurn && due <= last && due_.compare_exchange_strong(due, kNoTurn);
  return taken ? static_cast<Reservation*>(current_) : nullptr;
}

void JobQueue::end_turn() {
  is_reserved_.store(false);
  if (retire(*current_)) advance(*current_);
}

void JobQueue::run(TileId tile) {
  Job& job = shares_.job();
  if (job.failed_.load(std::memory_order_relaxed)) return;
  const bool is_traced = trace_.is_on();
  const Clock::time_point start = is_traced ? Clock::now() : Clock::time_point();
  try {
    job.between_steps(tile.thread);
    job.run_tile(tile);
  } catch (...) {
    record_failure(job);
  }
  if (is_traced) trace_.record(tile.thread, phase_name_, start);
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
    is_reserved_.store(true);
    due_.store(job.turn_);
    listener_.reservation_due();
    return false;
  }
  if (phase_start_) trace_.record(trace_.queue_track(is_background()), phase_name_, *phase_start_);
  phase_start_.reset();
  Phase phase;
  bool has_phase = false;
  try {
    has_phase = !job.failed_.load() && job.next_phase(phase);
    if (has_phase && job.cancelled_.load()) throw cancelled_error();
  } catch (...) {
    has_phase = false;
    record_failure(job);
  }
  if (!has_phase) return retire(job);
  if (phase.runs == 0) return true;
  phase_name_ = phase.name;
  last_start_.store(job.started_at_, std::memory_order_relaxed);
  if (trace_.is_on()) phase_start_ = Clock::now();
  shares_.deal(phase, job);
  listener_.tiles_published(is_background());
  return false;
}

// Returns whether another job is waiting, which this thread must then start.
bool JobQueue::retire(Job& job) {
  if (trace_.is_on()) trace_.record(trace_.queue_track(is_background()), job.name(), job.started_at_, job.subject());
  job.on_end(job.error_);
  bool has_next = false;
  {
    const std::lock_guard lock(mutex_);
    current_ = job.next_;
    // A job without a turn ran within a reservation, which is current again and goes on.
    const Turn turn = job.turn_ == kNoTurn ? kNoTurn : job.last_turn_;
    if (turn == kNoTurn) is_reserved_.store(true);
    has_next = turn != kNoTurn && current_ != nullptr;
    if (has_next) {
      current_->previous_ = nullptr;
      current_->started_at_ = Clock::now();
    }
    if (job.holds_ticket_) tickets_returned_.fetch_add(1);
    job.done_.store(true);  // The owner may destroy the job from here on.
    if (turn != kNoTurn) finished_.store(turn);
  }
  listener_.job_done(is_background());
  return has_next;
}

}  // namespace hostmoe::runtime
