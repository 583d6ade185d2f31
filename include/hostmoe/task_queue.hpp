#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "hostmoe/export.h"

namespace hostmoe {

/// What the templates below are made of. Not for users.
namespace detail {

struct BackendState;

class Callable {
 public:
  virtual ~Callable() = default;
  virtual void run() = 0;
};

template <class Result>
struct WithResult : Callable {
  using Stored =
      std::conditional_t<std::is_lvalue_reference_v<Result>, std::reference_wrapper<std::remove_reference_t<Result>>,
                         std::conditional_t<std::is_void_v<Result>, bool, std::remove_cv_t<Result>>>;
  std::optional<Stored> result;
};

template <class Function>
using Returned = std::invoke_result_t<std::decay_t<Function>>;

template <class Function>
using ResultOf = std::conditional_t<std::is_rvalue_reference_v<Returned<Function>>,
                                    std::remove_cvref_t<Returned<Function>>, Returned<Function>>;

template <class Function>
class FunctionTask final : public WithResult<ResultOf<Function>> {
 public:
  explicit FunctionTask(Function&& function) : function_(std::in_place, std::forward<Function>(function)) {}

  void run() override {
    struct Discard {
      ~Discard() { function.reset(); }
      std::optional<std::decay_t<Function>>& function;
    } const discard{function_};
    if constexpr (std::is_void_v<ResultOf<Function>>) {
      std::invoke(std::move(*function_));
    } else {
      this->result.emplace(std::invoke(std::move(*function_)));
    }
  }

 private:
  std::optional<std::decay_t<Function>> function_;
};

class HOSTMOE_API TaskHandle {
 public:
  TaskHandle() noexcept = default;
  explicit TaskHandle(void* task) noexcept : task_(task) {}
  TaskHandle(TaskHandle&& other) noexcept : task_(std::exchange(other.task_, nullptr)) {}
  TaskHandle& operator=(TaskHandle other) noexcept {
    std::swap(task_, other.task_);
    return *this;
  }
  ~TaskHandle();

  [[nodiscard]] bool ready() const;
  void wait() const;
  [[nodiscard]] Callable& outcome() const;

 private:
  void* task_ = nullptr;
};

}  // namespace detail

/// The result of a task. It may outlive the backend. Destroying it neither waits for the task nor cancels it.
template <class Result>
class TaskFuture {
 public:
  TaskFuture() noexcept = default;

  /// Whether wait() would return without blocking.
  [[nodiscard]] bool ready() const { return task_.ready(); }

  /// Blocks until the task has run and its callable is destroyed. Waiting for an empty future does nothing.
  void wait() const { task_.wait(); }

  /// Waits, then returns the task's result or throws its exception. Afterwards the future is empty, and get() on an
  /// empty future throws Error.
  Result get() {
    wait();
    const detail::TaskHandle task = std::move(task_);
    [[maybe_unused]] auto& outcome = static_cast<detail::WithResult<Result>&>(task.outcome());
    if constexpr (!std::is_void_v<Result>) return std::move(*outcome.result);
  }

 private:
  friend class TaskQueue;
  explicit TaskFuture(detail::TaskHandle task) noexcept : task_(std::move(task)) {}
  detail::TaskHandle task_;
};

/// Runs callables on a backend's workers. It is a handle, from Backend::queue: copies refer to the same queue, and any
/// thread may use them.
///
/// Enqueueing throws Error once the backend has been shut down, and blocks if the queue is full, except in a task. It
/// may then stay blocked until half the queue has drained. A task may call layers, enqueue other tasks and wait for
/// their futures. Its callable is destroyed before its future is ready, so the result must not refer to the captures.
///
/// That works even with one worker: a worker that waits for a task which has not begun runs it on its own stack, and a
/// chain that would overflow the stack fails with ErrorKind::out_of_memory.
///
/// A task starts once a worker has finished its tile, and then occupies that worker. Layer calls go on with the others,
/// but a load needs a worker on each node that is free or waits for one of our futures, and a batch on a CUDA stream
/// needs one free worker and its turn. So do not synchronize such a stream in an in-order task, or in tasks on all
/// workers.
class HOSTMOE_API TaskQueue {
 public:
  /// Runs `function()` on any worker, at the same time as other tasks and calls.
  template <class Function>
  TaskFuture<detail::ResultOf<Function>> enqueue(Function&& function) const {
    return make(std::forward<Function>(function), false);
  }

  /// Runs `function()` after all earlier layer calls and in-order tasks have finished, and before later ones begin.
  /// Its own layer calls run at once. Those of other threads come after it, so it cannot wait for them: waiting
  /// for such a Future, or for a task that it holds up, throws Error, and destroying such a Future ends the program.
  template <class Function>
  TaskFuture<detail::ResultOf<Function>> enqueue_in_order(Function&& function) const {
    return make(std::forward<Function>(function), true);
  }

  /// Waits for all tasks and layer calls accepted so far, except the newest `leave_pending` of those that run in order.
  /// It does not wait for background calls. In a task it throws Error.
  void wait(std::size_t leave_pending = 0) const;

 private:
  friend class Backend;
  explicit TaskQueue(std::shared_ptr<detail::BackendState> state) : state_(std::move(state)) {}

  template <class Function>
  TaskFuture<detail::ResultOf<Function>> make(Function&& function, bool in_order) const {
    return TaskFuture<detail::ResultOf<Function>>(
        push(std::make_unique<detail::FunctionTask<Function>>(std::forward<Function>(function)), in_order));
  }

  [[nodiscard]] detail::TaskHandle push(std::unique_ptr<detail::Callable> callable, bool in_order) const;

  std::shared_ptr<detail::BackendState> state_;
};

}  // namespace hostmoe
