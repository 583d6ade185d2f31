// What the plug-in keeps for each of ggml's buffers of weights. ggml tells nobody when a buffer is freed, written or
// read, so its functions for that are wrapped.
#pragma once

#include <cstdint>

#include "integrations/llama/layer_cache.hpp"
#include "integrations/llama/weights.hpp"

namespace hostmoe::llama {

// Null unless the tensor holds experts that hostmoe can compute. They last as long as its buffer.
Weights* weights_of(const Tensor& tensor);

// For the layers whose down projection is in the tensor's buffer.
LayerCache& layers_beside(const Tensor& tensor);

// Whether it holds the experts' biases in host memory. If so, biases_version follows it from now on.
bool watch_biases(const Tensor& tensor);

// Grows whenever such biases may have changed.
std::uint64_t biases_version();

}  // namespace hostmoe::llama
