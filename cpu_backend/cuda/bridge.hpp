// A backend's calls on CUDA streams. Nothing here touches the driver until a stream is first used.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "cpu_backend/cuda/default_streams.hpp"
#include "cpu_backend/cuda/device.hpp"
#include "hostmoe/options.hpp"

namespace hostmoe::cuda {

class Bridge {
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
  void report_failure() { shared_->link.report_failure(); }

  // Stops the engine's workers too, since no callback may reach them halfway through that.
  void shut_down_with_workers() noexcept;

 private:
  // A CUDA call can wait for its GPU, and that GPU for another, as in a collective. So each context has its own lock,
  // and no thread holds two. Only the threads that enqueue take them, and never a worker or a callback.
  struct Context {
    std::mutex mutex;
    std::optional<Device> device;
    std::optional<std::uint64_t> id;  // This is the context's id when the device was made.
    bool is_alive = false;            // Shutdown sets it if the device's memory and events still exist.
  };

  // All that callbacks and graphs can reach. If any may still come after shutdown, it is left in memory for them.
  struct Shared {
    explicit Shared(moe::Engine& engine) : link(engine), watch_list(engine) {}

    Link link;
    WatchList watch_list;
    std::map<Handle, Context> contexts;
  };

  Driver& driver();
  Context& context_to_enqueue_on(Handle context);
  Context* known_context(Handle context);
  void enqueue_in(Handle context, const LayerPointer& layer, const Batch& batch, Handle stream,
                  const StreamCallOptions& options);
  void stage(Device& device, const Destination& destination, const LayerPointer& layer, const Batch& batch,
             const StreamCallOptions& options);
  bool try_to_join(Handle context, const LayerPointer& layer, Handle stream);
  bool try_to_free(Handle handle, Context& context) noexcept;

  moe::Engine& engine_;
  Handoff wanted_;
  int staging_tokens_;
  bool graphs_share_staging_;
  std::unique_ptr<Shared> shared_;
  DefaultStreams default_streams_;

  std::mutex mutex_;  // It guards the opening of the driver and the map of contexts, and nothing that waits for a GPU.
  std::unique_ptr<Driver> driver_;
  std::atomic<bool> shut_down_{false};
  bool still_referenced_ = false;
};

}  // namespace hostmoe::cuda
