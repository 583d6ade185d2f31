// The plug-in's buffer type. llama.cpp uses it for weights and for intermediate results alike. All but the Weights is
// plain memory, yet it does not claim to be host memory, since ggml would then read packed weights itself.
#pragma once

#include <cstdint>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/layer_cache.hpp"
#include "integrations/llama/weights.hpp"

namespace hostmoe::llama {

inline constexpr const char* kDeviceName = "HOSTMOE";

ggml_backend_buffer_type make_buffer_type(ggml_backend_dev_t device);

bool is_ours(ggml_backend_buffer_type_t type);
bool is_ours(const ggml_tensor& tensor);

// Grows whenever a weight in one of our buffers may have changed.
std::uint64_t constants_version();

// Null unless the tensor is one that our buffers pack.
Weights* packed_weights_of(const ggml_tensor& tensor);

// For the layers whose down projection is in that buffer.
LayerCache& layers_in_our(ggml_backend_buffer_t buffer);

}  // namespace hostmoe::llama
