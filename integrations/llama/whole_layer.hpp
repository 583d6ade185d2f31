// Recognizes the nodes of a whole layer, so that they can run as one call. They go from gate and up to the weighted
// sum, or only to each slot's result: the scheduler gives the rest to a GPU if there is one.
#pragma once

#include <optional>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/layer_cache.hpp"

namespace hostmoe::llama {

struct WholeLayer {
  int first_node = 0;
  int last_node = 0;  // the only one whose result anything else reads, but for pending_factors
  Recipe recipe{};
  const Tensor* down = nullptr;
  const Tensor* input = nullptr;           // [hidden, 1, tokens]
  const Tensor* ids = nullptr;             // [slots, tokens]
  const Tensor* router_weights = nullptr;  // [1, slots, tokens]; none if they came before the experts
  bool is_summed = false;
  int slots = 0;  // the first so many

  // The ids that pick scales and biases, if they are another tensor. One call is right only where the two agree.
  const Tensor* router_ids = nullptr;

  // Some models divide down's input by a factor for each slot, to keep it within fp16, and multiply the result by it.
  // Our kernels need neither. If that multiplication is outside these nodes, these are its factors, and must become 1.
  const Tensor* pending_factors = nullptr;
};

// The weights of a product with experts, or null if that product is left to ggml.
std::shared_ptr<const Held> held_for(const Tensor& product);

// The whole layer that ends at this node, if there is one and no other work lies within it.
std::optional<WholeLayer> whole_layer_ending_at(const Graph& graph, int node);

}  // namespace hostmoe::llama
