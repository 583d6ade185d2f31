// The plug-in is two libraries. The preloaded one is tiny, since every child process inherits it. It stands in for
// three of ggml's functions, and opens the other when one of those is first called. This is what passes between them.
#pragma once

#include <cstdint>

#include "hostmoe/export.h"

namespace hostmoe::llama {

struct Device;
struct Graph;
struct Plan;
struct Tensor;

using ComputeGraph = int (*)(Graph*, Plan*);            // ggml_graph_compute, of ggml's CPU backend
using SupportsNode = bool (*)(Device*, const Tensor*);  // ggml_backend_dev_supports_op

struct Tally {
  std::uint64_t whole_layers;
  std::uint64_t single_products;
};

// `stock` is the function that the program meant to call, and `caller` an address in the code that did.
struct Hooks {
  int (*compute_graph)(ComputeGraph stock, Graph* graph, Plan* plan);
  bool (*supports_node)(SupportsNode stock, const void* caller, Device* device, const Tensor* node);
  bool (*meet)(const void* pool);  // Returns false if the thread must go to ggml_barrier instead.
  Tally (*tally)();
};

}  // namespace hostmoe::llama

extern "C" HOSTMOE_API const hostmoe::llama::Hooks hostmoe_llama_hooks;
