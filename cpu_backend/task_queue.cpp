#include "hostmoe/task_queue.hpp"

#include "base/errors.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {
namespace {

tasks::TaskRunner& runner_of(const std::shared_ptr<detail::BackendState>& state) {
  if (!state) throw invalid_argument("this TaskQueue has been moved from");
  state->origin.check();
  return state->engine.tasks();
}

tasks::Task& as_task(void* task) { return *static_cast<tasks::Task*>(task); }

}  // namespace

detail::TaskHandle TaskQueue::push(std::unique_ptr<detail::Callable> callable, bool in_order) const {
  tasks::TaskRunner& runner = runner_of(state_);
  return detail::TaskHandle(in_order ? runner.enqueue_in_order(std::move(callable))
                                     : runner.enqueue(std::move(callable)));
}

void TaskQueue::wait(std::size_t leave_pending) const { runner_of(state_).wait_for_all_but(leave_pending); }

detail::TaskHandle::~TaskHandle() {
  if (task_ != nullptr && !as_task(task_).origin().inherited()) as_task(task_).release_with_result();
}

bool detail::TaskHandle::ready() const {
  return task_ == nullptr || as_task(task_).done() || as_task(task_).origin().inherited();
}

void detail::TaskHandle::wait() const {
  if (task_ == nullptr || as_task(task_).done()) return;
  as_task(task_).origin().check();
  tasks::TaskRunner::wait(as_task(task_));
}

detail::Callable& detail::TaskHandle::outcome() const {
  if (task_ == nullptr) throw invalid_argument("this TaskFuture is empty");
  as_task(task_).rethrow();
  return as_task(task_).callable();
}

}  // namespace hostmoe
