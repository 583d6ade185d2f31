// Makes hostmoe's calls for the nodes of a graph, whose tensors need not be dense.
#pragma once

#include <cstdint>
#include <vector>

#include "integrations/llama/whole_layer.hpp"

namespace hostmoe::llama {

class NodeCalls {
 public:
  void run_whole_layer(const Layer& layer, const WholeLayer& whole, const Tensor& output);
  void run_product(const Held& weights, const Tensor& node);

 private:
  // Dense copies, which last until the next.
  const float* gather_rows(const Tensor& input, std::int64_t rows_per_token);
  const std::int32_t* gather_ids(const Tensor& ids, int slots);
  const float* gather_router_weights(const WholeLayer& whole);

  std::vector<float> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> router_weights_;
  std::vector<float> one_output_;
};

}  // namespace hostmoe::llama
