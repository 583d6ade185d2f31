#include "cpu_backend/runtime/job_queue.hpp"

#include <algorithm>
#include <memory>

#include "cpu_backend/runtime/task.hpp"

namespace hostmoe::runtime {
namespace {

// Keeps a task's place in the line. It is never asked for phases.
class Placeholder final : public Job {
  bool next_phase(Phase& /*phase*/) override { return false; }
  void run_tile(TileId /*tile*/) override {}
};

}  // namespace

JobQueue::JobQueue(std::span<const topology::Partition> partitions, Listener& listener)
    : listener_(listener), shares_(partitions), tile_counts_(partitions.size()) {}

void JobQueue::reset(Job& job) {
  job.next_ = nullptr;
  job.error_ = nullptr;
  job.turn_ = 0;
  job.failed_.store(false, std::memory_order_relaxed);
  job.done_.store(false, std::memory_order_relaxed);
}

bool JobQueue::try_push(Job& job, std::uint64_t capacity) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_ || (closed_to_tasks_ && job.task_ != nullptr)) throw_shut_down();
    if (unfinished() >= capacity) return false;
    reset(job);
    job.turn_ = accepted_.fetch_add(1) + 1;
    if (job.task_ != nullptr) job.task_->set_turn(job.turn_);
    if (newest_ != nullptr) {
      newest_ = newest_->next_ = &job;
      return true;
    }
    newest_ = current_ = &job;
  }
  advance();
  return true;
}

bool JobQueue::try_push(Task& task, std::uint64_t capacity) {
  std::unique_ptr<Job> job = std::make_unique<Placeholder>();
  job->task_ = &task;
  if (!try_push(*job, capacity)) return false;
  (void)job.release();  // NOLINT(bugprone-unused-return-value): end_turn deletes it
  return true;
}

void JobQueue::push_within_turn(Job& job) {
  reset(job);
  job.next_ = std::exchange(current_, &job);
  advance();
}

void JobQueue::close_to_tasks() {
  const std::lock_guard lock(mutex_);
  closed_to_tasks_ = true;
}

void JobQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

Task* JobQueue::take_due_task(Turn last) {
  Turn due = due_.load();
  return due != 0 && due <= last && due_.compare_exchange_strong(due, 0) ? current_->task_ : nullptr;
}

void JobQueue::end_turn() {
  const std::unique_ptr<Job> placeholder(current_);
  if (retire(*placeholder)) advance();
}

void JobQueue::run(TileId tile) {
  Job& job = *current_;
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

// One thread at a time gets here: the one that found the queue empty, or the one that ended a phase.
void JobQueue::advance() {
  while (begin_phase(*current_)) {
  }
}

// Returns whether it is still this thread's turn to advance.
bool JobQueue::begin_phase(Job& job) {
  if (job.task_ != nullptr) {
    due_.store(job.turn_);
    listener_.task_due();
    return false;
  }
  std::fill(tile_counts_.begin(), tile_counts_.end(), 0);
  Phase phase{tile_counts_};
  bool has_phase = false;
  try {
    has_phase = !job.failed_.load() && job.next_phase(phase);
  } catch (...) {
    record_failure(job);
  }
  return has_phase ? publish(phase) : retire(job);
}

bool JobQueue::publish(const Phase& phase) {
  shares_.deal(phase);
  epoch_.fetch_add(1);
  listener_.tiles_published();
  return shares_.report_dealt();
}

bool JobQueue::retire(Job& job) {
  job.on_end(job.error_);
  bool has_next = false;
  {
    const std::lock_guard lock(mutex_);
    current_ = job.next_;
    const Turn turn = job.turn_;  // 0 within a task's turn, which goes on
    has_next = turn != 0 && current_ != nullptr;
    if (current_ == nullptr) newest_ = nullptr;
    job.done_.store(true);  // the owner may destroy the job from here on
    if (turn != 0) finished_.store(turn);
  }
  listener_.job_done();
  return has_next;
}

}  // namespace hostmoe::runtime
