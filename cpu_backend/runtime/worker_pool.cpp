#include "cpu_backend/runtime/worker_pool.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sched.h>

#include <cfenv>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

using namespace std::chrono_literals;

// Spans the GPU's work between two layers of one token, so decoding never pays for a wake-up.
constexpr std::chrono::nanoseconds kSpinBudget = 1ms;
constexpr std::chrono::nanoseconds kNoSpin = 0ns;

// Tiles round the same way on every thread, whatever rounding or flush-to-zero mode the caller has set.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_{};
};

}  // namespace

template <class KeepWatching>
void WorkerPool::watch_doorbell(KeepWatching keep_watching) {
  if (!doorbell_unwatched() || watching_.exchange(true)) return;
  // The signal may depend on a thread that needs this very core, so it is offered up every ten microseconds or so.
  const int checks_between_yields = spin_budget() == kNoSpin ? 1 : 256;
  Doorbell& doorbell = *doorbell_.load();
  unsigned checks = 0;
  do {
    if (const int answered = doorbell.answer(); answered > 0) {
      expected_signals_.fetch_sub(answered);
    } else if (++checks % checks_between_yields == 0) {
      std::this_thread::yield();
    } else {
      relax_cpu();
    }
  } while (expected_signals_.load() > 0 && keep_watching());
  watching_.store(false);
  if (doorbell_unwatched()) idle_workers_.notify_all();
}

// A caller for as long as it waits. At most one at a time takes a worker's place.
class WorkerPool::Guest {
 public:
  explicit Guest(WorkerPool& pool) : pool_(pool), replaced_(pool.worker_on_this_core()) {
    seated_ = replaced_ != kNobody && !pool_.guest_present_.exchange(true);
    if (seated_ && pool_.benched_.load() != replaced_) {
      pool_.benched_.store(replaced_);
      pool_.bench_.notify_all();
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

  void see_through(const Job& job) {
    if (!seated_) {
      pool_.recall_if_needed();
      pool_.onlookers_.wait(replaced_ == kNobody ? pool_.spin_budget() : kNoSpin, [&] { return job.done(); });
      return;
    }
    // If the worker was pre-empted inside a tile, it needs this core to finish it.
    const Worker& worker = pool_.workers_[replaced_];
    pool_.guest_.wait(kNoSpin, [&] { return job.done() || !worker.in_tiles.load(); });
    const DefaultFloatMode float_mode;
    while (!job.done()) {
      const std::uint64_t seen = pool_.queue_.epoch();
      pool_.queue_.work(worker.partition, pool_.thread_slots() - 1, [&] { return !job.done(); });
      pool_.guest_.wait(pool_.spin_budget(), [&] { return job.done() || pool_.queue_.epoch() != seen; });
    }
  }

 private:
  WorkerPool& pool_;
  int replaced_;
  bool seated_ = false;
};

WorkerPool::WorkerPool(const topology::Topology& topology, const topology::Placement& placement)
    : queue_(static_cast<int>(placement.partitions.size()), *this), workers_(placement.seats.size()) {
  try {
    start_workers(topology, placement);
  } catch (const std::system_error& error) {
    shut_down();
    throw Error(fmt::format("cannot start {} worker threads: {}", workers_.size(), error.what()));
  } catch (...) {
    shut_down();
    throw;
  }
}

void WorkerPool::start_workers(const topology::Topology& topology, const topology::Placement& placement) {
  const int count = static_cast<int>(workers_.size());
  for (int index = 0; index < count; ++index) {
    workers_[index].partition = placement.seats[index].partition;
    workers_[index].thread = std::thread(
        [this, &topology, index, cpu = placement.seats[index].cpu, name = fmt::format("hostmoe-{}", index)] {
          pthread_setname_np(pthread_self(), name.c_str());
          workers_[index].pinning_error = topology.pin_this_thread(cpu);
          started_.fetch_add(1);
          onlookers_.notify_all();
          serve(index);
        });
  }
  onlookers_.wait(kNoSpin, [&] { return started_.load() == count; });

  for (const Worker& worker : workers_) {
    if (worker.pinning_error) pinning_error_ = worker.pinning_error;
  }
  if (pinning_error_ || !topology.is_this_machine()) return;
  for (int index = 0; index < count; ++index) worker_of_cpu_.emplace(placement.seats[index].cpu, index);
  for (int index = 0; index < count; ++index) {
    for (const int sibling : placement.seats[index].core_cpus) worker_of_cpu_.emplace(sibling, index);
  }
  // Only a thread with a CPU to itself may spin; any other would take time from one that has work.
  if (!placement.oversubscribed) spin_budget_.store(kSpinBudget);
}

WorkerPool::~WorkerPool() { shut_down(); }

void WorkerPool::shut_down() {
  queue_.close();
  onlookers_.wait(kNoSpin, [&] { return !queue_.busy(); });
  stopping_.store(true);
  idle_workers_.notify_all();
  bench_.notify_all();
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
  // A departing caller may still be at the doorbell. Taking the watch for good keeps later ones away.
  while (!doorbell_closed_ && watching_.exchange(true)) std::this_thread::yield();
  doorbell_closed_ = true;
}

void WorkerPool::submit(Job& job) {
  queue_.push(job);
  recall_if_needed();
}

void WorkerPool::run(Job& job) {
  Guest guest(*this);
  queue_.push(job);
  guest.see_through(job);
}

void WorkerPool::wait(const Job& job) {
  if (!job.done()) Guest(*this).see_through(job);
}

void WorkerPool::serve(int index) {
  const DefaultFloatMode float_mode;
  Worker& self = workers_[index];
  const auto on_duty = [&] { return benched_.load() != index; };
  while (!stopping_.load()) {
    const std::uint64_t seen = queue_.epoch();
    bool interrupted = false;
    self.in_tiles.store(true);
    queue_.work(self.partition, index, [&] {
      interrupted = interrupted || !on_duty();
      return !interrupted;
    });
    self.in_tiles.store(false);
    const auto called_away = [&] { return queue_.epoch() != seen || !on_duty() || stopping_.load(); };
    if (interrupted || !on_duty()) {
      rest_on_bench(index);
    } else if (doorbell_unwatched()) {
      watch_doorbell([&] { return !called_away(); });
    } else {
      idle_workers_.wait(spin_budget(), [&] { return called_away() || doorbell_unwatched(); });
    }
  }
}

void WorkerPool::expect(Doorbell& doorbell, int signals) {
  doorbell_.store(&doorbell);
  expected_signals_.fetch_add(signals);
  if (doorbell_unwatched()) idle_workers_.notify_all();
  recall_if_needed();
}

bool WorkerPool::needs_every_worker() const {
  return (queue_.busy() || expected_signals_.load() > 0) && !guest_present_.load();
}

void WorkerPool::rest_on_bench(int index) {
  guest_.notify_all();
  bench_.wait(kNoSpin, [&] { return benched_.load() != index || stopping_.load() || needs_every_worker(); });
  benched_.compare_exchange_strong(index, kNobody);
}

void WorkerPool::recall_if_needed() {
  if (needs_every_worker()) bench_.notify_all();
}

int WorkerPool::worker_on_this_core() const {
  if (worker_of_cpu_.empty()) return 0;  // unpinned workers are all alike
  const auto found = worker_of_cpu_.find(sched_getcpu());
  return found != worker_of_cpu_.end() ? found->second : kNobody;
}

void WorkerPool::tiles_published() {
  idle_workers_.notify_all();
  guest_.notify_all();
}

void WorkerPool::job_done() {
  guest_.notify_all();
  onlookers_.notify_all();
}

}  // namespace hostmoe::runtime
