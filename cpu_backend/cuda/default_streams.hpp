// The handle of a default stream names no GPU, and the thread's current context may be another GPU's, or none. So a
// call takes its context from its arrays. A join has no arrays, so the context is noted for it here.
#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu_backend/cuda/driver.hpp"
#include "hostmoe/batch.hpp"

namespace hostmoe::cuda {

// Any thread may call these. The lock is never held during a CUDA call.
class DefaultStreams {
 public:
  using LayerPointer = std::shared_ptr<const void>;

  // Throws Error if the call's join could not be told from that of an earlier call.
  Handle context_for_enqueue(Driver& driver, const LayerPointer& layer, Handle stream, const Batch& batch);
  void note_enqueued(Driver& driver, const LayerPointer& layer, Handle stream, Handle context);

  // Null if the layer has no batch on such a stream.
  Handle context_for_join(Driver& driver, const LayerPointer& layer, Handle stream);
  void note_joined(const LayerPointer& layer, Handle stream, Handle context);

 private:
  // A call that has been enqueued and not yet joined.
  struct Unjoined {
    [[nodiscard]] bool matches(const LayerPointer& other, Handle other_stream) const;

    std::weak_ptr<const void> layer;
    Handle stream;
    std::thread::id thread;
    Handle context;
    bool context_was_current;
  };

  std::mutex mutex_;
  std::vector<Unjoined> unjoined_;
  Handle latest_context_ = nullptr;
};

}  // namespace hostmoe::cuda
