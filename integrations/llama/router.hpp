// A layer's router, which lets the workers read its experts ahead while the GPU works. The CPU's part of the graph has
// no node that reads the router, so it is found by its name.
#pragma once

#include "hostmoe/weights.hpp"
#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {

// Copies the router to the experts, if a GPU has it and it is in floats. Their `owner` then keeps the copy.
void add_router(const Graph& graph, const Tensor& down_weights, Experts& experts);

}  // namespace hostmoe::llama
