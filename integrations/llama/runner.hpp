// Computes a graph of ggml's CPU backend. Each whole layer, and each other product with experts, becomes one custom
// node, and ggml then runs the graph as ever. So its threads go from its own nodes to ours and back without a wake-up,
// and its options for threads, its abort callback and its fused operators all apply.
#pragma once

#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {

// Says the cause of a failure, and returns ggml's status. It leaves the graph and the plan as they were.
int run_graph(ComputeGraph stock, Graph& graph, Plan& plan);

// What all graphs so far have run.
Tally tally();

}  // namespace hostmoe::llama
