#include "integrations/llama/buffer_state.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "integrations/llama/buffer.hpp"

namespace hostmoe::llama {
namespace {

struct HostBuffer {
  void (*stock_free)(ggml_backend_buffer_t) = nullptr;
  std::map<const ggml_tensor*, Weights> weights;
  LayerCache layers;
};

// It is never destroyed, since a program may free its model after this library's destructors have run.
struct HostBuffers {
  std::mutex mutex;
  std::map<ggml_backend_buffer_t, HostBuffer> known;
};

HostBuffers& host_buffers() {
  static auto* buffers = new HostBuffers;
  return *buffers;
}

void free_host_buffer(ggml_backend_buffer_t buffer) {
  std::unique_lock lock(host_buffers().mutex);
  auto entry = host_buffers().known.extract(buffer);
  lock.unlock();
  const auto stock_free = entry.mapped().stock_free;
  entry = {};
  if (stock_free != nullptr) stock_free(buffer);
}

// The caller holds the mutex. ggml tells nobody when a buffer goes, so its function for that is wrapped.
HostBuffer& state_of_host(ggml_backend_buffer_t buffer) {
  const auto [entry, is_new] = host_buffers().known.try_emplace(buffer);
  if (is_new) entry->second.stock_free = std::exchange(buffer->iface.free_buffer, free_host_buffer);
  return entry->second;
}

}  // namespace

bool is_constant(const ggml_tensor& tensor) {
  return tensor.buffer != nullptr && tensor.op == GGML_OP_NONE &&
         tensor.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
         (is_ours(tensor) || ggml_backend_buffer_is_host(tensor.buffer));
}

// A LoRA in ggml's buffers is left to ggml: its products are too small to gain from our workers.
Weights* weights_of(const ggml_tensor& tensor) {
  if (is_ours(tensor)) return packed_weights_of(tensor);
  if (!is_constant(tensor) || !is_models_experts(tensor) || !Weights::can_pack(tensor)) return nullptr;
  const std::lock_guard lock(host_buffers().mutex);
  return &state_of_host(tensor.buffer).weights.try_emplace(&tensor, tensor, Weights::Owner::ggml).first->second;
}

LayerCache& layers_beside(const ggml_tensor& tensor) {
  if (is_ours(tensor)) return layers_in_our(tensor.buffer);
  const std::lock_guard lock(host_buffers().mutex);
  return state_of_host(tensor.buffer).layers;
}

}  // namespace hostmoe::llama
