// For each buffer of weights, the plug-in keeps the packed tensors and the layers that are made of them. This finds
// them, whether the buffer is ours or one of ggml's in host memory.
#pragma once

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/layer_cache.hpp"
#include "integrations/llama/weights.hpp"

namespace hostmoe::llama {

// Null unless the tensor holds experts that hostmoe computes. They last as long as its buffer.
Weights* weights_of(const ggml_tensor& tensor);

// For the layers whose down projection is in the tensor's buffer.
LayerCache& layers_beside(const ggml_tensor& tensor);

// Whether it is a weight that we can read, and that changes only where constants_version shows it. llama.cpp writes
// those in its own buffers only while it loads them.
bool is_constant(const ggml_tensor& tensor);

}  // namespace hostmoe::llama
