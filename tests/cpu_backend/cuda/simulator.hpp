// A GPU made of threads, behind simulated_driver.cpp. It keeps the documented rules and aborts when a client breaks
// one: streams are asynchronous and in order, host functions share one thread and may not call CUDA, a graph freezes
// values at capture, and the CPU cannot touch device memory.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace hostmoe::simulator {

using Operation = std::function<void()>;

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "simulated CUDA driver: %s\n", rule);
  std::abort();
}

// Runs operations in order on a thread that sleeps when there are none.
class Sequence {
 public:
  Sequence() : thread_([this] { serve(); }) {}

  ~Sequence() {
    push(nullptr);
    thread_.join();
  }

  // Returns the operation's number, for wait_for.
  std::uint64_t push(Operation operation) {
    const std::lock_guard lock(mutex_);
    pending_.push_back(std::move(operation));
    changed_.notify_all();
    return ++pushed_;
  }

  void wait_for(std::uint64_t number) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= number; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !pending_.empty(); });
      Operation operation = std::move(pending_.front());
      pending_.pop_front();
      if (!operation) return;
      lock.unlock();
      operation();
      operation = nullptr;
      lock.lock();
      ++finished_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Operation> pending_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::thread thread_;
};

// Live allocations. A device address has a tag that makes it fault on the CPU.
class Memory {
 public:
  CUdeviceptr allocate(std::size_t bytes, CUcontext device) {
    constexpr std::size_t kAlignment = 256;
    void* memory = std::aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
    const CUdeviceptr address = reinterpret_cast<CUdeviceptr>(memory) | (device != nullptr ? kDeviceTag : 0);
    const std::lock_guard lock(mutex_);
    blocks_[address] = {static_cast<std::byte*>(memory), bytes, device};
    return address;
  }

  void free(CUdeviceptr address) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(address);
    require(found != blocks_.end(), "freed what was not allocated");
    std::free(found->second.memory);
    blocks_.erase(found);
  }

  // Null unless the whole range is pinned, or on that device.
  std::byte* find(CUdeviceptr address, std::size_t bytes, CUcontext device) {
    const std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return nullptr;
    const auto& [start, block] = *--after;
    const bool reachable = block.device == nullptr || block.device == device;
    return reachable && address - start + bytes <= block.bytes ? block.memory + (address - start) : nullptr;
  }

  std::byte* reach(CUdeviceptr address, std::size_t bytes, CUcontext device) {
    std::byte* memory = find(address, bytes, device);
    require(memory != nullptr, "the device touched memory that it cannot reach");
    return memory;
  }

  std::size_t count() {
    const std::lock_guard lock(mutex_);
    return blocks_.size();
  }

 private:
  static constexpr CUdeviceptr kDeviceTag = CUdeviceptr{1} << 54;

  struct Block {
    std::byte* memory;
    std::size_t bytes;
    CUcontext device;  // null for pinned host memory
  };

  std::mutex mutex_;
  std::map<CUdeviceptr, Block> blocks_;
};

struct Recording {
  std::vector<Operation> operations;
  std::vector<std::shared_ptr<void>> user_objects;
};

}  // namespace hostmoe::simulator
