#include "cpu_backend/runtime/task_queue.hpp"

#include <algorithm>
#include <numeric>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

// Returns how many tiles were unclaimed before this one, or 0. The load keeps idle threads from writing the line.
int claim(std::atomic<int>& unclaimed) { return unclaimed.load() > 0 ? std::max(unclaimed.fetch_sub(1), 0) : 0; }

}  // namespace

TaskQueue::TaskQueue(int partitions, Listener& listener)
    : listener_(listener), counters_(partitions), tile_counts_(partitions) {}

void TaskQueue::push(Job& job) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error("the backend has been shut down");
    job.next_ = nullptr;
    job.error_ = nullptr;
    job.failed_.store(false, std::memory_order_relaxed);
    job.done_.store(false, std::memory_order_relaxed);
    if (newest_ != nullptr) {
      newest_ = newest_->next_ = &job;
      return;
    }
    newest_ = current_ = &job;
    busy_.store(true);
  }
  advance();
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

bool TaskQueue::run_one(int partition, bool is_home, int thread) {
  Counter& counter = counters_[partition];
  int unclaimed = claim(counter.shared);
  if (unclaimed == 0 && is_home) unclaimed = claim(counter.local);
  if (unclaimed == 0) return false;
  Job& job = *current_;
  if (job.failed_.load(std::memory_order_relaxed)) return true;
  try {
    job.run_tile({partition, tile_counts_[partition] - unclaimed, thread});
  } catch (...) {
    record_failure(job);
  }
  return true;
}

void TaskQueue::record_failure(Job& job) {
  if (!job.failed_.exchange(true)) job.error_ = std::current_exception();
}

// One thread at a time gets here: the one that found the queue empty, or the one that ended a phase.
void TaskQueue::advance() {
  while (begin_phase(*current_)) {
  }
}

// Returns whether it is still this thread's turn to advance.
bool TaskQueue::begin_phase(Job& job) {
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

bool TaskQueue::publish(const Phase& phase) {
  // The publisher counts as one more tile, so the phase cannot end while its counters are being written.
  unfinished_.store(std::accumulate(phase.tiles.begin(), phase.tiles.end(), 1));
  for (std::size_t partition = 0; partition < counters_.size(); ++partition) {
    Counter& counter = counters_[partition];
    (phase.local_only ? counter.local : counter.shared).store(phase.tiles[partition]);
  }
  epoch_.fetch_add(1);
  listener_.tiles_published();
  return report(1);
}

bool TaskQueue::retire(Job& job) {
  job.on_end(job.error_);
  bool has_next = false;
  {
    const std::lock_guard lock(mutex_);
    current_ = job.next_;
    has_next = current_ != nullptr;
    job.done_.store(true);  // the owner may destroy the job from here on
    if (!has_next) {
      newest_ = nullptr;
      busy_.store(false);
    }
  }
  listener_.job_done();
  return has_next;
}

}  // namespace hostmoe::runtime
