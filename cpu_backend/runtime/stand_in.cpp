#include "cpu_backend/runtime/stand_in.hpp"

#include <sched.h>

namespace hostmoe::runtime {

// A CPU belongs to the worker that is pinned to it, or else to one on the same core.
void StandIn::note_pinning(std::span<const topology::Seat> seats) {
  const auto assign = [this](std::size_t cpu, int worker) {
    worker_of_cpu_.resize(std::max(worker_of_cpu_.size(), cpu + 1), kNobody);
    if (worker_of_cpu_[cpu] == kNobody) worker_of_cpu_[cpu] = worker;
  };
  for (int worker = 0; worker < idle_.count(); ++worker) assign(seats[worker].cpu, worker);
  for (int worker = 0; worker < idle_.count(); ++worker) {
    for (const int sibling : seats[worker].core_cpus) assign(sibling, worker);
  }
}

int StandIn::worker_on_this_core() const {
  if (worker_of_cpu_.empty()) return 0;
  const auto cpu = static_cast<std::size_t>(sched_getcpu());
  return cpu < worker_of_cpu_.size() ? worker_of_cpu_[cpu] : kNobody;
}

bool StandIn::begin_work(int near) {
  if (near == kNobody || is_caller_at_work_.exchange(true)) return false;
  if (replaced() == near) return true;
  if (const int released = replaced_.exchange(near); released != kNobody) idle_.wake(released);
  return true;
}

bool StandIn::note_gpu_thread(int near) {
  if (under_gpu_thread_.load() != near) under_gpu_thread_.store(near);
  return replaced() != near && !needs_every_worker();
}

void StandIn::restore_gpu_thread() {
  if (int nobody = kNobody; has_gpu_thread() && replaced() == kNobody && !needs_every_worker())
    replaced_.compare_exchange_strong(nobody, under_gpu_thread_.load());
}

void StandIn::recall_if_needed() {
  if (const int worker = replaced(); worker != kNobody && needs_every_worker()) idle_.wake(worker);
}

// The background always needs every worker, because a load's tiles may not leave their NUMA node.
bool StandIn::needs_every_worker() const {
  const bool has_calls = foreground_.unfinished() > 0 || doorbell_.expecting();
  return (background_.unfinished() > 0 || (has_calls && !can_do_without_replaced())) && !is_caller_at_work();
}

// Only the GPU's jobs do without it: a submitted call, which holds a ticket, is no sign that a thread is waiting for a
// GPU. Some other worker must be outside a task, since the tasks may be waiting for the very stream that needs one.
bool StandIn::can_do_without_replaced() const {
  if (!has_gpu_thread() || foreground_.has_tickets_out()) return false;
  for (int worker = 0; worker < idle_.count(); ++worker) {
    if (worker != replaced() && !in_task_[worker].flag.load()) return true;
  }
  return false;
}

}  // namespace hostmoe::runtime
