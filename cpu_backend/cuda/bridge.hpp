// A backend's calls on CUDA streams. Nothing here touches the driver until a stream is first used.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>

#include "cpu_backend/cuda/device.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::cuda {

class Bridge final : runtime::Doorbell {
 public:
  using LayerPointer = std::shared_ptr<const moe::LoadedLayer>;

  Bridge(moe::Engine& engine, const BackendOptions& options);
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  ~Bridge();

  void enqueue(const LayerPointer& layer, const Batch& batch, Handle stream, const StreamCallOptions& options);
  void join(const LayerPointer& layer, Handle stream);
  Handoff probe(int device);

  // Throws the error of a round that failed, once.
  void report_failure();

  // Stops the engine's workers too, since no callback may reach them halfway through that.
  void shut_down_with_workers() noexcept;

 private:
  struct Context {
    Context(Driver& driver, Link& link, Doorbell& doorbell, Handle handle, Handoff wanted, Context* previous)
        : device(driver, link, doorbell, handle, wanted), older(previous) {}

    Device device;
    Context* older;
  };

  // All that callbacks and graphs can reach. If any may still come after shutdown, it is left in memory for them.
  struct Shared {
    explicit Shared(moe::Engine& engine) : link(engine) {}

    Link link;
    std::list<Context> contexts;
  };

  int answer() noexcept override;
  Driver& driver();
  Device& device_of(Handle context);
  Booking& booking_for(Device& device, const Destination& destination, Handle stream, Request& request,
                       std::int64_t all_tokens);
  void enqueue_start(Device& device, Booking& booking, Handle stream, const Request& request,
                     std::span<const DeviceAddress, 3> inputs, DeviceAddress mask);
  void enqueue_finish(Device& device, Booking& booking, Handle stream);

  moe::Engine& engine_;
  Handoff wanted_;
  int staging_tokens_;
  std::unique_ptr<Shared> shared_;
  std::atomic<Context*> newest_context_{nullptr};  // The doorbell's watcher takes no lock, so it follows this list.

  std::mutex mutex_;  // Only the threads that enqueue take it, and never a worker or a callback.
  std::unique_ptr<Driver> driver_;
  bool shut_down_ = false;
  bool still_referenced_ = false;
};

}  // namespace hostmoe::cuda
