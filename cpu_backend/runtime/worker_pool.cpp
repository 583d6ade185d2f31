#include "cpu_backend/runtime/worker_pool.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

// Shards are allocated whole, at 16 bytes a task.
constexpr std::int64_t kMostQueuedTasks = 1 << 24;

int shard_count(const BackendOptions& options, int workers) {
  if (options.queue_shards < 0 || options.queue_shards > topology::kMaxThreads) {
    throw Error(
        fmt::format("queue_shards must be between 0 and {}, not {}", topology::kMaxThreads, options.queue_shards));
  }
  const int shards = options.queue_shards == 0 ? workers : options.queue_shards;
  if (options.queue_capacity < 1 || options.queue_capacity > kMostQueuedTasks / shards) {
    throw Error(fmt::format("queue_capacity must be between 1 and {}, not {}", kMostQueuedTasks / shards,
                            options.queue_capacity));
  }
  return shards;
}

// A CPU belongs to the worker that is pinned to it, or else to one on the same core.
std::vector<int> map_cpus_to_workers(std::span<const topology::Seat> seats) {
  std::vector<int> worker_of_cpu;
  const auto assign = [&](std::size_t cpu, std::size_t worker) {
    worker_of_cpu.resize(std::max(worker_of_cpu.size(), cpu + 1), kNobody);
    if (worker_of_cpu[cpu] == kNobody) worker_of_cpu[cpu] = static_cast<int>(worker);
  };
  for (std::size_t worker = 0; worker < seats.size(); ++worker) assign(seats[worker].cpu, worker);
  for (std::size_t worker = 0; worker < seats.size(); ++worker) {
    for (const int sibling : seats[worker].core_cpus) assign(sibling, worker);
  }
  return worker_of_cpu;
}

}  // namespace

thread_local WorkerPool::Worker* WorkerPool::current_worker_ = nullptr;

WorkerPool::WorkerPool(const topology::Topology& topology, const topology::Placement& placement,
                       const BackendOptions& options)
    : workers_(placement.seats.size()),
      capacity_(options.queue_capacity),
      jobs_(placement.partitions, *this),
      tasks_(shard_count(options, thread_slots() - 1), options.queue_capacity, thread_slots() - 1),
      idle_(thread_slots() - 1) {
  try {
    start_workers(topology, placement, options);
  } catch (...) {
    shut_down();
    throw;
  }
}

WorkerPool::~WorkerPool() { shut_down(); }

void WorkerPool::start_workers(const topology::Topology& topology, const topology::Placement& placement,
                               const BackendOptions& options) {
  const auto live = [&](Worker& self, const std::string& name) {
    pthread_setname_np(pthread_self(), name.c_str());
    current_worker_ = &self;
    try {
      self.pinning_error = topology.confine_this_thread(placement.seats[self.index].affinity);
      if (options.on_worker_start) options.on_worker_start(self.index);
    } catch (...) {
      self.start_error = std::current_exception();
    }
    if (started_.fetch_add(1) + 1 == thread_slots() - 1) onlookers_.notify_all();
    helpers_.sleep([this] { return ready_.load() || stopping_.load(); });
    serve(self);
  };
  for (int index = 0; Worker & worker : workers_) {
    worker.pool = this;
    worker.index = index++;
    try {
      worker.thread = std::thread(live, std::ref(worker), fmt::format("hostmoe-{}", worker.index));
    } catch (const std::system_error& error) {
      throw Error(fmt::format("cannot start {} worker threads: {}", workers_.size(), error.what()));
    }
  }
  onlookers_.sleep([this] { return started_.load() == thread_slots() - 1; });

  for (const Worker& worker : workers_) {
    if (worker.start_error) std::rethrow_exception(worker.start_error);
    if (worker.pinning_error) pinning_error_ = worker.pinning_error;
  }
  const bool pinned = placement.pinned && !pinning_error_ && topology.is_this_machine();
  if (pinned) worker_of_cpu_ = map_cpus_to_workers(placement.seats);
  choose_budgets(options.spin_budget, pinned && placement.may_spin);
  ready_.store(true);
  helpers_.notify_all();
}

void WorkerPool::choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin) {
  if (!asked && !may_spin) return;
  constexpr std::chrono::microseconds kLongest = std::chrono::hours(24);  // far from overflowing as nanoseconds
  if (asked && asked->count() < 0) {
    throw Error(fmt::format("spin_budget must be 0 or more, not {} microseconds", asked->count()));
  }
  if (asked) fixed_spin_ = std::min(*asked, kLongest);
  spins_ = !asked || asked->count() > 0;
  const auto choose = [&](SpinBudget& budget) { asked ? budget.fix(*fixed_spin_) : budget.make_adaptive(); };
  for (Worker& worker : workers_) choose(worker.budget);
  choose(guest_budget_);
  choose(onlooker_budget_);
}

void WorkerPool::shut_down() {
  finish_tasks();
  jobs_.close();
  onlookers_.sleep([this] { return jobs_.unfinished() == 0; });
  stopping_.store(true);
  helpers_.notify_all();
  idle_.wake_all(kNobody);
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
  doorbell_.close();  // a departing caller may still be at it
}

// A phase's tiles and one task take turns, so that neither kind can starve the other.
void WorkerPool::serve(Worker& self) {
  const auto on_duty = [&] { return benched_.load() != self.index; };
  for (std::uint64_t seen = 0; !stopping_.load();) {
    if (const std::uint64_t epoch = jobs_.epoch(); epoch != seen && on_duty()) {
      bool interrupted = false;
      run_tiles(self.index, self.index, [&] { return !(interrupted = interrupted || !on_duty()); });
      if (!interrupted) seen = epoch;
    }
    const auto called_away = [&] {
      return jobs_.epoch() != seen || !on_duty() || stopping_.load() || jobs_.has_due_task() || tasks_.has_task();
    };
    if (!on_duty()) {
      rest_on_bench(self);
    } else if (doorbell_.unwatched()) {
      watch_doorbell([&] { return !called_away(); });
      run_any_task(self);
    } else if (!run_any_task(self)) {
      if (self.crowded.load() && self.crowded.exchange(false)) self.budget.give_way(Clock::now());
      const bool yielding = yields_cores();
      SpinBudget none;
      idle_.wait(self.index, yielding ? none : self.budget, [&] {
        return called_away() || doorbell_.unwatched() || self.crowded.load() || (!yielding && yields_cores());
      });
    }
  }
}

// A caller runs no tasks in a worker's place, so they are still this one's duty.
void WorkerPool::rest_on_bench(Worker& self) {
  if (int index = self.index; needs_every_worker()) {
    benched_.compare_exchange_strong(index, kNobody);
  } else if (!run_any_task(self)) {
    pass_on_need(self.index);
    SpinBudget none;
    idle_.wait(self.index, none, [&] {
      return benched_.load() != self.index || stopping_.load() || needs_every_worker() || jobs_.has_due_task() ||
             tasks_.has_task();
    });
  }
}

WorkerPool::Worker* WorkerPool::this_worker() const {
  return current_worker_ != nullptr && current_worker_->pool == this ? current_worker_ : nullptr;
}

int WorkerPool::worker_on_this_core() const {
  if (worker_of_cpu_.empty()) return 0;  // unpinned workers are all alike
  const auto cpu = static_cast<std::size_t>(sched_getcpu());
  return cpu < worker_of_cpu_.size() ? worker_of_cpu_[cpu] : kNobody;
}

}  // namespace hostmoe::runtime
