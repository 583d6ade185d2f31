// Recognizes the nodes of a whole layer, from gate and up to the weighted sum, so that they can run as one call.
#pragma once

#include <optional>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/layer_cache.hpp"

namespace hostmoe::llama {

struct Chain {
  int first_node = 0;
  int last_node = 0;  // the only one whose result anything else reads
  Recipe recipe{};
  const ggml_tensor* down = nullptr;
  const ggml_tensor* input = nullptr;           // [hidden, 1, tokens]
  const ggml_tensor* ids = nullptr;             // [slots, tokens]
  const ggml_tensor* router_weights = nullptr;  // [1, slots, tokens]; none if they came before the experts
  int summed_slots = 0;                         // the first so many
};

// The chain that ends at this node, if there is one and no other work lies within it.
std::optional<Chain> chain_ending_at(const ggml_cgraph& graph, int node);

}  // namespace hostmoe::llama
