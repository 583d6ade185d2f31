// WorkerPool: submitting jobs, and working while waiting for them.
#include "cpu_backend/runtime/worker_pool.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::runtime {

// A caller for as long as it waits. At most one at a time takes a worker's place.
class WorkerPool::Guest {
 public:
  explicit Guest(WorkerPool& pool) : pool_(pool), replaced_(pool.worker_on_this_core()) {
    seated_ = replaced_ != kNobody && !pool_.guest_present_.exchange(true);
    if (seated_ && pool_.benched_.load() != replaced_) {
      if (const int released = pool_.benched_.exchange(replaced_); released != kNobody) pool_.idle_.wake(released);
    }
  }

  Guest(const Guest&) = delete;
  Guest& operator=(const Guest&) = delete;

  ~Guest() {
    if (seated_) {
      pool_.watch_doorbell([] { return false; });  // the replaced worker's duty, so blocking calls cannot starve it
      pool_.guest_present_.store(false);
    }
    pool_.recall_if_needed();
  }

  template <class Condition>
  void stay_until(Condition done) {
    if (seated_) return work_until(done);
    pool_.recall_if_needed();
    SpinBudget none;
    pool_.onlookers_.wait(replaced_ == kNobody ? pool_.onlooker_budget_ : none, done);
  }

 private:
  template <class Condition>
  void work_until(Condition done) {
    SpinBudget none;
    while (!done()) {
      const std::uint64_t seen = pool_.jobs_.epoch();
      pool_.run_tiles(replaced_, pool_.thread_slots() - 1, [&] { return !done(); });
      // While the replaced worker is awake it needs this core, perhaps to finish a tile.
      const bool alone = pool_.idle_.asleep(replaced_);
      pool_.helpers_.wait(alone ? pool_.guest_budget_ : none, [&] {
        return done() || pool_.jobs_.epoch() != seen || (alone && !pool_.idle_.asleep(replaced_));
      });
    }
  }

  WorkerPool& pool_;
  int replaced_;
  bool seated_ = false;
};

void WorkerPool::run(Job& job) {
  const auto done = [&job] { return job.done(); };
  Worker* self = this_worker();
  if (self == nullptr) {
    Guest guest(*this);
    jobs_.try_push(job);
    return guest.stay_until(done);
  }
  if (self->holds_turn) {
    jobs_.push_within_turn(job);
    return work_until(*self, 0, done);
  }
  post(job);
  await_turn(*self, job.turn(), done);
}

// A worker must not wait for room, since it may be the one to make it.
void WorkerPool::submit(Job& job) {
  if (const Worker* self = this_worker()) return self->holds_turn ? run(job) : post(job);
  while (!jobs_.try_push(job, capacity_)) wait_for_room();
  recall_if_needed();
}

void WorkerPool::post(Job& job) {
  jobs_.try_push(job);
  recall_if_needed();
}

void WorkerPool::wait(const Job& job) {
  const auto done = [&job] { return job.done(); };
  if (done()) return;
  Worker* self = this_worker();
  self != nullptr ? await_turn(*self, job.turn(), done) : Guest(*this).stay_until(done);
}

void WorkerPool::wait_for_turn(Turn turn) {
  const auto done = [&] { return jobs_.finished() >= turn; };
  if (!done()) Guest(*this).stay_until(done);
}

void WorkerPool::wait_for_room() {
  if (const Turn accepted = jobs_.accepted(); accepted >= capacity_) wait_for_turn(accepted - capacity_ + 1);
}

void WorkerPool::await_turn(Worker& self, Turn turn, const std::function<bool()>& done) {
  if (self.holds_turn) throw Error("a task that runs in order cannot wait for what comes after it");
  announce_awaited(self, turn);
  work_until(self, turn, done);
}

// For a worker that waits inside a task. It may be the only one, so it does all that comes before what it waits for,
// and no other task, which might wait for the one beneath it.
void WorkerPool::work_until(Worker& self, Turn last_needed, const std::function<bool()>& done) {
  while (!done()) {
    const std::uint64_t seen = jobs_.epoch();
    run_tiles(self.index, self.index, [] { return true; });
    if (run_due_task(self, last_needed)) continue;
    SpinBudget none;
    helpers_.wait(benched_.load() == self.index ? none : self.budget,
                  [&] { return done() || jobs_.epoch() != seen || jobs_.has_due_task(last_needed); });
  }
}

void WorkerPool::expect(Doorbell& doorbell, int signals) {
  doorbell_.expect(doorbell, signals);
  // All, so that they are awake when the signal comes.
  if (doorbell_.unwatched()) wake_for_tiles();
  recall_if_needed();
}

bool WorkerPool::needs_every_worker() const {
  return (jobs_.unfinished() > 0 || doorbell_.expecting()) && !guest_present_.load();
}

void WorkerPool::recall_if_needed() {
  if (const int benched = benched_.load(); benched != kNobody && needs_every_worker()) idle_.wake(benched);
}

void WorkerPool::wake_for_tiles() {
  if (idle_.any_asleep()) idle_.wake_all(worker_on_this_core(), benched_.load());
}

void WorkerPool::tiles_published() {
  wake_for_tiles();
  helpers_.notify_all();
}

void WorkerPool::job_done() {
  helpers_.notify_all();
  onlookers_.notify_all();
}

}  // namespace hostmoe::runtime
