// A GPU's primary context, and the things that the tier makes in it.
#pragma once

#include <memory>

#include "cpu_backend/cuda/driver.hpp"

namespace hostmoe::gpu_tier {

// What it makes must be made, used and destroyed within a scope from `enter`.
class Context {
 public:
  using Owned = std::shared_ptr<void>;

  explicit Context(int device) : driver_(cuda::Driver::open()), handle_(driver_->lasting_primary_context(device)) {}

  [[nodiscard]] cuda::Driver& driver() const { return *driver_; }
  [[nodiscard]] cuda::ContextScope enter() const { return {*driver_, handle_}; }

  // Destroying it waits for it, so memory that is destroyed afterwards is no longer being copied.
  [[nodiscard]] Owned new_event() const {
    return {driver_->create_sleeping_event(), [this](cuda::Handle event) {
              (void)driver_->try_to_wait(event);
              driver_->destroy_event(event);
            }};
  }

  [[nodiscard]] Owned new_stream() const {
    return {driver_->create_stream(), [this](cuda::Handle stream) { driver_->destroy_stream(stream); }};
  }

  [[nodiscard]] std::shared_ptr<std::byte> new_pinned(std::size_t bytes) const {
    return {driver_->allocate_pinned(bytes), [this](std::byte* memory) { driver_->free_pinned(memory); }};
  }

 private:
  std::unique_ptr<cuda::Driver> driver_;
  cuda::Handle handle_;
};

}  // namespace hostmoe::gpu_tier
