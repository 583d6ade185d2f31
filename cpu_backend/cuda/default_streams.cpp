#include "cpu_backend/cuda/default_streams.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "base/errors.hpp"
#include "cpu_backend/cuda/link.hpp"

namespace hostmoe::cuda {
namespace {

// The current context is kept if its GPU holds any of the arrays, or if no GPU does. Null if nothing gives a context.
Handle context_of_arrays(Driver& driver, const Batch& batch, const Driver::Place& current) {
  if (batch.tokens == 0) return current.context;
  std::optional<Driver::Place> on_other_gpu;
  Handle pinned_by = nullptr;
  for (const void* array : std::array<const void*, 4>{batch.hidden_states.data, batch.output.data,
                                                      batch.expert_ids.data, batch.router_weights.data}) {
    const Driver::Place residence = driver.residence_of(array);
    if (!residence.device) {
      if (pinned_by == nullptr) pinned_by = residence.context;
    } else if (residence.device == current.device) {
      return current.context;
    } else if (!on_other_gpu) {
      on_other_gpu = residence;
    }
  }
  if (!on_other_gpu) return current.context != nullptr ? current.context : pinned_by;
  return on_other_gpu->context != nullptr ? on_other_gpu->context
                                          : driver.lasting_primary_context(*on_other_gpu->device);
}

}  // namespace

bool DefaultStreams::Unjoined::matches(const LayerPointer& other, Handle other_stream) const {
  return same_owner(layer, other) && stream == other_stream &&
         (stream != kPerThreadStream || thread == std::this_thread::get_id());
}

Handle DefaultStreams::context_for_enqueue(Driver& driver, const LayerPointer& layer, Handle stream,
                                           const Batch& batch) {
  const Driver::Place current = driver.current();
  Handle context = context_of_arrays(driver, batch, current);
  const std::lock_guard lock(mutex_);
  if (context == nullptr && batch.tokens == 0) context = latest_context_;
  if (context == nullptr) {
    throw invalid_argument(
        "the default stream names no GPU here: this thread has no current CUDA context, and none of the batch's "
        "arrays is device or pinned memory");
  }
  const auto is_confusable = [&](const Unjoined& call) {
    return call.matches(layer, stream) && call.thread == std::this_thread::get_id() && call.context != context &&
           !(call.context_was_current && context == current.context);
  };
  if (std::ranges::any_of(unjoined_, is_confusable)) {
    throw invalid_argument(
        "this layer already has a batch on the default stream of another GPU: join it first, or make each GPU "
        "current for its enqueue and its join");
  }
  return context;
}

void DefaultStreams::note_enqueued(Driver& driver, const LayerPointer& layer, Handle stream, Handle context) {
  const bool is_current = driver.current().context == context;
  const std::lock_guard lock(mutex_);
  // A call is left over if its layer or its capture ended without a join.
  std::erase_if(unjoined_, [&](const Unjoined& call) {
    return call.layer.expired() || (call.matches(layer, stream) && call.context == context);
  });
  unjoined_.push_back({layer, stream, std::this_thread::get_id(), context, is_current});
  latest_context_ = context;
}

// One layer can be on the default streams of several GPUs. The thread that enqueued tells which is meant, and after
// that the current context.
Handle DefaultStreams::context_for_join(Driver& driver, const LayerPointer& layer, Handle stream) {
  Handle current = driver.current().context;
  const auto likelihood = [&](const Unjoined& call) {
    return std::array{call.matches(layer, stream), call.thread == std::this_thread::get_id(), call.context == current};
  };
  const std::lock_guard lock(mutex_);
  const auto best = std::ranges::max_element(unjoined_, {}, likelihood);
  return best != unjoined_.end() && best->matches(layer, stream) ? best->context : nullptr;
}

void DefaultStreams::note_joined(const LayerPointer& layer, Handle stream, Handle context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(unjoined_,
                [&](const Unjoined& call) { return call.matches(layer, stream) && call.context == context; });
}

}  // namespace hostmoe::cuda
