#include "cpu_backend/runtime/worker_pool.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "hostmoe/error.hpp"

namespace hostmoe::runtime {
namespace {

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

thread_local const WorkerPool::Worker* WorkerPool::current_worker_ = nullptr;

WorkerPool::WorkerPool(const topology::Topology& topology, const topology::Placement& placement,
                       const BackendOptions& options, TaskSource& tasks)
    : tasks_(tasks),
      while_waiting_(options.while_waiting),
      workers_(placement.seats.size()),
      capacity_(options.queue_capacity),
      trace_(max_threads()),
      jobs_(placement.seats, *this, trace_, nullptr),
      background_(placement.seats, *this, trace_, this),
      idle_(worker_count()) {
  try {
    start_workers(topology, placement, options);
  } catch (...) {
    shut_down();
    throw;
  }
}

WorkerPool::~WorkerPool() { shut_down(); }

// The budgets depend on whether pinning worked, so every worker reports its start and then waits for the decision.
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
    if (started_.fetch_add(1) + 1 == worker_count()) onlookers_.notify_all();
    helpers_.sleep([this] { return ready_.load() || stopping_.load(); });
    serve(self);
  };
  for (int index = 0; Worker & worker : workers_) {
    worker.pool = this;
    worker.index = index++;
    worker.cpu = &cpus_[placement.seats[worker.index].cpu];
    worker.cpu->workers.push_back(worker.index);
    try {
      const SignalsBlocked blocked;
      worker.thread = std::thread(live, std::ref(worker), fmt::format("hostmoe-{}", worker.index));
    } catch (const std::system_error& error) {
      throw Error(ErrorKind::other, fmt::format("cannot start {} worker threads: {}", workers_.size(), error.what()));
    }
  }
  onlookers_.sleep([this] { return started_.load() == worker_count(); });

  for (const Worker& worker : workers_) {
    if (worker.start_error) std::rethrow_exception(worker.start_error);
    if (worker.pinning_error) pinning_error_ = worker.pinning_error;
  }
  const bool pinned = placement.pinned && !pinning_error_ && topology.is_this_machine();
  if (pinned) worker_of_cpu_ = map_cpus_to_workers(placement.seats);
  std::size_t cpus = 0;
  for (const topology::Core& core : topology.cores()) cpus += core.cpus.size();
  fills_every_cpu_ = workers_.size() * options.ranks >= cpus;
  choose_budgets(options.spin_budget, pinned && placement.may_spin);
  ready_.store(true);
  helpers_.notify_all();
}

void WorkerPool::choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin) {
  if (!asked && !may_spin) return;
  constexpr std::chrono::microseconds kLongest = std::chrono::hours(24);  // It must not overflow as nanoseconds.
  if (asked && asked->count() < 0) {
    throw Error(ErrorKind::invalid_argument,
                fmt::format("spin_budget must be 0 or more, not {} microseconds", asked->count()));
  }
  if (asked) fixed_spin_ = std::min(*asked, kLongest);
  spins_ = !asked || asked->count() > 0;
  const auto choose = [&](SpinBudget& budget) { asked ? budget.fix(*fixed_spin_) : budget.make_adaptive(); };
  for (Worker& worker : workers_) choose(worker.budget);
  choose(caller_budget_);
  choose(onlooker_budget_);
}

void WorkerPool::shut_down() {
  const NoThreadCancel no_cancel;
  tasks_.finish();
  jobs_.close();
  background_.close();
  onlookers_.sleep([this] { return jobs_.unfinished() == 0; });
  background_waiters_.sleep([this] { return background_.unfinished() == 0; });
  stopping_.store(true);
  helpers_.notify_all();
  idle_.wake_all(kNobody);
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
  doorbell_.close();  // A caller that is leaving may still be looking at the doorbell.
}

// A worker's whole life. It alternates between a phase's tiles and a task, so that neither kind starves the other.
void WorkerPool::serve(Worker& self) {
  std::uint64_t served_epoch = 0;
  const auto has_news = [&] {
    return jobs_.epoch() != served_epoch || is_replaced(self) || stopping_.load() || tasks_.has_task() ||
           is_due_in_background(self);
  };
  while (!stopping_.load()) {
    if (self.in_task.load()) self.in_task.store(false);
    const std::uint64_t epoch = jobs_.epoch();
    if (epoch != served_epoch && !is_replaced(self) && run_phase(self)) served_epoch = epoch;

    if (is_due_in_background(self)) {
      run_background_phase(self);
      tasks_.run_some(self.index);
    } else if (is_replaced(self)) {
      stand_by(self);
    } else if (doorbell_.unwatched()) {
      watch_doorbell([&] { return !has_news(); });
      tasks_.run_some(self.index);
    } else if (!tasks_.run_some(self.index)) {
      if (self.crowded.load() && self.crowded.exchange(false)) self.budget.give_way(Clock::now());
      const bool yielding = yields_cores();
      SpinBudget none;
      idle_.wait(self.index, yielding ? none : self.budget, [&] {
        return has_news() || doorbell_.unwatched() || self.crowded.load() || (!yielding && yields_cores());
      });
    }
  }
}

// Returns false if a caller replaced the worker meanwhile, or the background has new tiles, from which the worker gives
// way to these for most of the time. Tiles may be left then, so the worker must look at this phase again.
bool WorkerPool::run_phase(Worker& self) {
  bool has_left = false;
  const auto keep_going = [&] {
    if (is_replaced(self) || is_due_in_background(self)) has_left = true;
    return !has_left;
  };
  run_tiles(self.index, self.index, self.budget, keep_going, [&] { return tasks_.has_task() || yields_cores(); });
  return !has_left;
}

// What a replaced worker does. The caller runs only tiles in its place, so the worker still runs tasks, and
// the background.
void WorkerPool::stand_by(Worker& self) {
  if (int index = self.index; needs_every_worker()) {
    replaced_.compare_exchange_strong(index, kNobody);
  } else if (!tasks_.run_some(self.index)) {
    pass_on_need(self.index);
    SpinBudget none;
    idle_.wait(self.index, none, [&] {
      return !is_replaced(self) || stopping_.load() || needs_every_worker() || tasks_.has_task() ||
             is_due_in_background(self);
    });
  }
}

// A task that is awaited, or that holds up the queue, may be loading a layer while all the workers of this node wait
// for it. So the worker runs a load's tiles too. Other background tiles it leaves alone, since they can be long and
// whoever waits for them can run them. The condition may hold for a moment only, and then tiles may have been left.
void WorkerPool::run_tiles_until(int worker, const std::function<bool()>& holds, Awaited awaited) {
  Worker& self = workers_[worker];
  std::uint64_t served_in_background = 0;
  const auto is_needed_by_load = [&] {
    return (awaited == Awaited::task || !jobs_.is_running_job()) && background_.has_local_tiles() &&
           background_.epoch() != served_in_background;
  };
  while (!holds()) {
    bool has_left = false;
    if (is_needed_by_load()) {
      const std::uint64_t due = background_.epoch();
      run_background_until(self, [&] { return has_left = has_left || holds(); });
      if (!has_left) served_in_background = due;
      continue;
    }
    const std::uint64_t seen = jobs_.epoch();
    SpinBudget none;
    const auto keep_going = [&] { return !(has_left = has_left || (awaited == Awaited::task && is_needed_by_load())); };
    run_tiles(worker, worker, is_replaced(self) ? none : self.budget, keep_going, std::cref(holds));
    if (has_left) continue;
    helpers_.wait(is_replaced(self) ? none : self.budget,
                  [&] { return holds() || jobs_.epoch() != seen || is_needed_by_load(); });
  }
}

void WorkerPool::pass_on_need(int worker) {
  if (idle_.any_asleep() && (tasks_.has_task() || doorbell_.unwatched())) idle_.wake_one(worker);
}

// A replaced worker counts as looking for work while it goes to sleep, and beside a GPU's thread it then stays asleep.
// So waking one worker would not be enough there.
void WorkerPool::begin_task(int worker) {
  workers_[worker].in_task.store(true);
  pass_on_need(worker);
  if (under_gpu_thread_.load() == kNobody) return;
  if (doorbell_.unwatched()) wake_for_tiles();
  recall_if_needed();
}

void WorkerPool::wake_for_tiles() {
  if (idle_.any_asleep()) idle_.wake_all(worker_on_this_core(), replaced_.load());
}

void WorkerPool::tiles_published(bool background) {
  wake_for_tiles();
  if (const int replaced = background ? replaced_.load() : kNobody; replaced != kNobody) idle_.wake(replaced);
  helpers_.notify_all();
}

void WorkerPool::reservation_due() {
  idle_.wake_one(worker_on_this_core());
  helpers_.notify_all();
  resume_those_aside();
}

void WorkerPool::job_done(bool background) {
  helpers_.notify_all();
  (background ? background_waiters_ : onlookers_).notify_all();
  resume_those_aside();
}

int WorkerPool::this_worker() const {
  return current_worker_ != nullptr && current_worker_->pool == this ? current_worker_->index : kNobody;
}

int WorkerPool::worker_on_this_core() const {
  if (worker_of_cpu_.empty()) return 0;  // Unpinned workers are all alike, so a caller may replace any of them.
  const auto cpu = static_cast<std::size_t>(sched_getcpu());
  return cpu < worker_of_cpu_.size() ? worker_of_cpu_[cpu] : kNobody;
}

}  // namespace hostmoe::runtime
