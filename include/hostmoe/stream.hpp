#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <memory>

namespace hostmoe {

/// A CUDA stream: a cudaStream_t or a CUstream. Null is the legacy default stream. That and cudaStreamPerThread mean
/// the stream of the GPU that holds the batch's arrays, or of the thread's current context if they are all pinned.
/// Without a current context, it is that of the context that pinned them. A thread that has one layer on the default
/// streams of several GPUs at once must make each current for its enqueue and its join.
struct Stream {
  explicit Stream(void* cuda_stream) : handle(cuda_stream) {}

  void* handle;
};

/// How a stream and the workers signal each other.
enum class Handoff {
  automatic,          ///< Memory operations if the driver runs them, else host functions.
  memory_operations,  ///< Flags in pinned memory: no callback for each layer, and no driver thread blocks.
  host_functions,     ///< Two callbacks for each layer. Works with every driver.
};

/// The options of Layer::enqueue.
struct StreamCallOptions {
  /// Of each token's experts that the call computes, this many with the lowest router weights run behind the others.
  /// Their sum is left out of this call's output and added to that of the call enqueued after its join, which must be
  /// on the same stream and in the same capture, if any. This changes the model's results.
  ///
  /// That next call must have the same tokens, top_k and hidden size, and no more experts. A step's last layer must
  /// defer nothing, and a sum cannot cross the start or end of a capture: the next enqueue throws if it would. A batch
  /// that goes in chunks defers nothing.
  int deferred_experts = 0;

  /// Optional. It is kept until the stream has passed the join, or for as long as the graph lives, so it can own the
  /// batch's arrays. A later enqueue on that GPU releases it, on whichever thread, or else the backend's shutdown.
  std::shared_ptr<const void> owner{};
};

}  // namespace hostmoe
