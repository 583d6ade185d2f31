// Live allocations, and which device can reach each. A device address has a tag that makes it fault on the CPU.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "tests/cpu_backend/cuda/simulator/require.hpp"

namespace hostmoe::simulator {

class Memory {
 public:
  using Address = std::uint64_t;

  enum class Kind {
    pinned,
    device,
    pooled,  // Stream-ordered memory belongs to a device, but to no context.
  };

  struct Block {
    std::byte* memory;
    std::size_t bytes;
    Kind kind;
    int device;
    bool mapped;  // A graph's allocation has an address from the capture on, but is mapped only by a launch.
  };

  static Memory& instance() {
    static auto* const kMemory = new Memory;  // Like the real driver's, it lasts until the process ends.
    return *kMemory;
  }

  // Returns zero beyond the limit of pinned memory. Pinned memory has its pages to itself.
  Address allocate(std::size_t bytes, Kind kind, int device, bool mapped = true) {
    const std::lock_guard lock(mutex_);
    const bool pins = kind == Kind::pinned;
    if (pins && pinned_bytes_ + bytes > pinned_limit_) return 0;
    const std::size_t alignment = pins ? getpagesize() : 256;
    auto* memory = static_cast<std::byte*>(std::aligned_alloc(alignment, (bytes + alignment - 1) & -alignment));
    const Address address = reinterpret_cast<Address>(memory) | (pins ? 0 : kDeviceTag);
    blocks_[address] = {memory, bytes, kind, device, mapped};
    if (pins) {
      pinned_bytes_ += bytes;
      newest_pinned_ = {memory, bytes};
    }
    return address;
  }

  void free(Address address) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(address);
    require(found != blocks_.end(), "freed what was not allocated");
    if (found->second.kind == Kind::pinned) pinned_bytes_ -= found->second.bytes;
    std::free(found->second.memory);
    blocks_.erase(found);
  }

  // What the device has pinned is no longer allocated, and touching it crashes.
  void lose_pinned(int device) {
    const std::lock_guard lock(mutex_);
    std::erase_if(blocks_, [&](const auto& entry) {
      const Block& block = entry.second;
      if (block.kind != Kind::pinned || block.device != device) return false;
      pinned_bytes_ -= block.bytes;
      require(mprotect(block.memory, block.bytes, PROT_NONE) == 0, "cannot protect lost memory");
      return true;
    });
  }

  void set_mapped(Address address, bool mapped) {
    const std::lock_guard lock(mutex_);
    blocks_.at(address).mapped = mapped;
  }

  // The part of a mapped block that is this range.
  std::optional<Block> find(Address address, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return {};
    const auto& [start, block] = *--after;
    if (!block.mapped || address - start + bytes > block.bytes) return {};
    return Block{block.memory + (address - start), bytes, block.kind, block.device, true};
  }

  // Null unless the device's kernels can use the whole range. Peer access does not extend to pools.
  std::byte* find_for(int device, Address address, std::size_t bytes) {
    const std::optional<Block> block = find(address, bytes);
    if (!block) return nullptr;
    if (block->kind == Kind::pinned || block->device == device) return block->memory;
    const std::lock_guard lock(mutex_);
    return block->kind == Kind::device && peers_.contains({device, block->device}) ? block->memory : nullptr;
  }

  std::byte* reach(int device, Address address, std::size_t bytes) {
    std::byte* memory = find_for(device, address, bytes);
    require(memory != nullptr, "the device touched memory that it cannot reach");
    return memory;
  }

  // Returns whether that changed anything.
  bool set_peer_access(int device, int peer, bool enabled) {
    const std::lock_guard lock(mutex_);
    return enabled ? peers_.insert({device, peer}).second : peers_.erase({device, peer}) > 0;
  }

  // Returns the previous limit.
  std::size_t limit_pinned(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    return std::exchange(pinned_limit_, bytes);
  }

  std::size_t count() {
    const std::lock_guard lock(mutex_);
    return blocks_.size();
  }

  std::size_t pinned_bytes() {
    const std::lock_guard lock(mutex_);
    return pinned_bytes_;
  }

  std::span<std::byte> newest_pinned() {
    const std::lock_guard lock(mutex_);
    return newest_pinned_;
  }

 private:
  static constexpr Address kDeviceTag = Address{1} << 54;

  std::mutex mutex_;
  std::map<Address, Block> blocks_;
  std::set<std::pair<int, int>> peers_;
  std::size_t pinned_bytes_ = 0;
  std::size_t pinned_limit_ = std::size_t{4} << 30;  // A small host could spare about this much.
  std::span<std::byte> newest_pinned_;
};

}  // namespace hostmoe::simulator
