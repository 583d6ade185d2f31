// What the driver's threads and the workers share with the threads that enqueue. None of it calls CUDA.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <shared_mutex>

#include "cpu_backend/moe/engine.hpp"

namespace hostmoe::cuda {

// Whether two shared or weak pointers have the same object, even if it is gone.
bool same_owner(const auto& one, const auto& other) { return !one.owner_before(other) && !other.owner_before(one); }

class Link {
 public:
  explicit Link(moe::Engine& engine) : engine_(&engine) {}

  // A driver's callback can come after the backend has gone, and `action` then gets null. Shutdown waits for an action
  // that has begun.
  template <class Action>
  void with_engine(Action action) {
    const std::shared_lock lock(engine_mutex_);
    action(engine_);
  }

  // Runs `shut_down` with every callback held off, and cuts them off from the engine for good.
  template <class Action>
  void sever(Action shut_down) {
    const std::lock_guard lock(engine_mutex_);
    shut_down();
    engine_ = nullptr;
  }

  // Keeps the first failure until it is taken, and prints it at once, because a program that only replays graphs makes
  // no call that could throw it. The backend's log is not used: that may need a lock, such as Python's, whose holder is
  // waiting for the stream.
  void record_failure(const std::exception_ptr& error) noexcept;

  // Throws the failure that is kept, if there is one, and forgets it.
  void report_failure();

 private:
  std::shared_mutex engine_mutex_;
  moe::Engine* engine_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> has_failure_{false};
};

}  // namespace hostmoe::cuda
