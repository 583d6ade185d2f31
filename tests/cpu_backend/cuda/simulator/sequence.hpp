// A thread that runs operations in order, and sleeps when there are none. Each stream has one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace hostmoe::simulator {

using Operation = std::function<void()>;

class Sequence {
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Operation> pending;
    std::uint64_t pushed = 0;
    std::uint64_t finished = 0;
  };

 public:
  // A place in a sequence, which it may outlive. An empty one has always been passed.
  class Mark {
   public:
    Mark() = default;
    Mark(std::shared_ptr<Queue> queue, std::uint64_t number) : queue_(std::move(queue)), number_(number) {}

    [[nodiscard]] bool empty() const { return !queue_; }

    [[nodiscard]] bool passed() const {
      if (empty()) return true;
      const std::lock_guard lock(queue_->mutex);
      return queue_->finished >= number_;
    }

    [[nodiscard]] bool passed_within(std::chrono::seconds limit) const {
      if (empty()) return true;
      std::unique_lock lock(queue_->mutex);
      return queue_->changed.wait_for(lock, limit, [this] { return queue_->finished >= number_; });
    }

    void wait() const {
      if (empty()) return;
      std::unique_lock lock(queue_->mutex);
      queue_->changed.wait(lock, [this] { return queue_->finished >= number_; });
    }

   private:
    std::shared_ptr<Queue> queue_;
    std::uint64_t number_ = 0;
  };

  Sequence() : thread_([this] { serve(*queue_); }) {}

  ~Sequence() {
    push(nullptr);
    thread_.join();
  }

  Mark push(Operation operation) {
    const std::lock_guard lock(queue_->mutex);
    queue_->pending.push_back(std::move(operation));
    queue_->changed.notify_all();
    return {queue_, ++queue_->pushed};
  }

  [[nodiscard]] Mark end() const {
    const std::lock_guard lock(queue_->mutex);
    return {queue_, queue_->pushed};
  }

  // Later operations run only after that mark of another sequence.
  void follow(const Mark& mark) {
    if (!mark.passed()) push([mark] { mark.wait(); });
  }

 private:
  static void serve(Queue& queue) {
    std::unique_lock lock(queue.mutex);
    for (bool stops = false; !stops;) {
      queue.changed.wait(lock, [&] { return !queue.pending.empty(); });
      Operation operation = std::move(queue.pending.front());
      queue.pending.pop_front();
      stops = !operation;
      lock.unlock();
      if (!stops) operation();
      operation = nullptr;
      lock.lock();
      ++queue.finished;
      queue.changed.notify_all();
    }
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace hostmoe::simulator
