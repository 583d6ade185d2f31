// What stands behind the public handles.
#pragma once

#include <forward_list>
#include <memory>
#include <mutex>
#include <optional>

#include "cpu_backend/cuda/bridge.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/export/copy_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "cpu_backend/runtime/fork_guard.hpp"
#include "cpu_backend/watch.hpp"
#include "hostmoe/backend.hpp"
#include "hostmoe/layer.hpp"

namespace hostmoe {

// The backend shares this with its layers and queues, so that one which outlives the backend gets an error rather than
// a dangling pointer.
struct __attribute__((visibility("hidden"))) detail::BackendState {
  explicit BackendState(const BackendOptions& options)
      : engine(options), bridge(engine, options), watch(Watch::if_asked_for(engine)) {}

  static BackendState& of(const Backend& backend) { return backend.state(); }
  static const moe::LoadedLayer& loaded(const Matrices& matrices);

  // See Backend::pack.
  static Matrices pack(const Backend& backend, const moe::GivenProjection& projection, const LayerOptions& options,
                       const std::string& name);

  // Any number of threads may call it, but not a worker.
  void shut_down();

  // Makes a blocking call.
  void run(const moe::LoadedLayer& layer, const Batch& batch, moe::Result result);

  runtime::ForkGuard origin;
  moe::Engine engine;
  cuda::Bridge bridge;
  std::unique_ptr<Watch> watch;
  std::mutex shutdown_mutex;
  bool is_shut_down = false;
  std::shared_ptr<BackendState> itself;  // This keeps a backend that a task has dropped.
};

struct __attribute__((visibility("hidden"))) Future::State {
  std::shared_ptr<Layer::State> layer;  // It keeps the weights while the job runs, and is null otherwise.
  std::optional<moe::ForwardJob> forward;
  std::optional<moe::CopyJob> copy;
  runtime::Job* job = nullptr;  // This is whichever of the two there is.
  State* next_free = nullptr;
};

struct __attribute__((visibility("hidden"))) Layer::State {
  State(std::shared_ptr<detail::BackendState> owner, const Experts& experts, const LayerOptions& options)
      : backend(std::move(owner)), loaded(std::make_shared<moe::LoadedLayer>(backend->engine, experts, options)) {}

  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  // Throws Error in a child of fork().
  [[nodiscard]] detail::BackendState& usable_backend() const;

  // It also throws on a worker, since a change waits for calls that may be behind the task.
  [[nodiscard]] detail::BackendState& backend_for_change() const;

  std::shared_ptr<detail::BackendState> backend;
  std::shared_ptr<moe::LoadedLayer> loaded;  // Streams and graphs refer to it weakly.

  // Calls are reused, so that submitting allocates only when more are in flight than ever before.
  std::mutex calls_mutex;
  std::forward_list<Future::State> calls;
  Future::State* free_calls = nullptr;
};

struct __attribute__((visibility("hidden"))) Matrices::State {
  std::shared_ptr<detail::BackendState> backend;
  std::shared_ptr<const moe::LoadedLayer> loaded;
};

}  // namespace hostmoe
