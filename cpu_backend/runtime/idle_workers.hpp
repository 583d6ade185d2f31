// Where workers wait for work, and who wakes whom. Each worker has a WaitPoint of its own, so that a waker can choose.
//
// Waking a thread is a system call, and one thread that woke 191 others would start its own work very late. So all are
// woken by a relay of two steps. The workers form blocks of about the square root of their number. The waker notes who
// is owed a wake-up and wakes one worker in each block, who wakes the rest of that block.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu_backend/runtime/job.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "hostmoe/counters.hpp"

namespace hostmoe::runtime {

// One bit for each worker.
class WorkerSet {
 public:
  explicit WorkerSet(int workers) : words_((workers + kBits - 1) / kBits) {}

  [[nodiscard]] bool contains(int worker) const { return (words_[worker / kBits].bits.load() & bit(worker)) != 0; }
  [[nodiscard]] bool empty() const;
  void insert(int worker) { words_[worker / kBits].bits.fetch_or(bit(worker)); }

  // Inserts another set's members from one block, but for one. Returns whether any of them was new. The block's size is
  // a power of two, up to 64, and `first` is a multiple of it.
  bool insert_block(const WorkerSet& others, int first, int size, int except);

  // Returns whether the worker was a member. Of several threads that try at once, one gets true.
  bool erase(int worker) {
    return contains(worker) && (words_[worker / kBits].bits.fetch_and(~bit(worker)) & bit(worker)) != 0;
  }

 private:
  static constexpr int kBits = 64;
  static std::uint64_t bit(int worker) { return std::uint64_t{1} << (worker % kBits); }

  struct alignas(kContendedAlignment) Word {
    std::atomic<std::uint64_t> bits{0};
  };
  std::vector<Word> words_;
};

// Throughout, `near` is the worker on the calling thread's core, or kNobody. That worker is woken last, since it cannot
// run without pushing the calling thread aside.
class IdleWorkers {
 public:
  explicit IdleWorkers(int workers);

  // Returns when the condition holds, someone has woken this worker, or the deadline has passed.
  template <class Condition, class Pastime = Relaxing>
  void wait(int worker, SpinBudget& budget, Condition holds, Deadline deadline = {}, Pastime pastime = {}) {
    Bed& bed = beds_[worker];
    bool lay_down = false;
    bed.looking.store(true);
    const auto may_get_up = [&] { return (lay_down && !asleep_.contains(worker)) || holds(); };
    const auto lie_down = [&] {
      lay_down = true;
      bed.naps.fetch_add(1, std::memory_order_relaxed);
      asleep_.insert(worker);
    };
    bed.point.wait(budget, may_get_up, deadline, lie_down, pastime);
    const bool woken = lay_down && !asleep_.erase(worker);
    if (lay_down) bed.naps.fetch_add(1, std::memory_order_relaxed);
    bed.looking.store(false);
    if (woken) relay(worker);
  }

  // Starts a relay that reaches every sleeper but `except`.
  void wake_all(int near, int except = kNobody);

  // Makes sure that some worker will look for work, unless all are busy. A worker that is spinning, or already waking,
  // is enough.
  void wake_one(int near);

  // Returns whether the worker was asleep.
  bool wake(int worker);

  [[nodiscard]] int count() const { return static_cast<int>(beds_.size()); }
  [[nodiscard]] bool asleep(int worker) const { return asleep_.contains(worker); }
  [[nodiscard]] bool any_asleep() const { return !asleep_.empty(); }

  // Sets those of the counters that are about workers.
  void count_naps(Counters& counters) const;

 private:
  struct Bed {
    WaitPoint point;

    // While this is set, the worker will check for all kinds of work before it begins any, or pass the need on.
    alignas(kContendedAlignment) std::atomic<bool> looking{false};
    std::atomic<std::uint64_t> naps{0};  // It rises when the worker lies down, and again when it gets up.
  };

  // Wakes all that are owed it in this worker's block, and the worker itself last.
  void relay(int worker);
  bool wake_if_owed(int worker) { return worker < count() && owed_.erase(worker) && wake(worker); }
  [[nodiscard]] bool awake_and_looking(int worker) const { return !asleep(worker) && beds_[worker].looking.load(); }

  int block_size_ = 1;
  std::vector<Bed> beds_;
  WorkerSet asleep_;  // The thread that takes a worker out of this set must wake it.
  WorkerSet owed_;    // These are the sleepers that the relay has yet to reach.
};

}  // namespace hostmoe::runtime
