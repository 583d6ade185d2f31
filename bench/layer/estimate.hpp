// What a checkpoint's layer will cost on this machine, without reading its weights.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

// What Backend::load would take, but for the rounding to pages. Throws Error if it would refuse the description.
std::size_t memory_needed(const Experts& experts, const LayerOptions& options);

class DecodeEstimator {
 public:
  DecodeEstimator(Backend& backend, LayerOptions options);

  // The time of one token: measured, once for each kind of layer, on random weights of its shape and formats.
  double seconds(const Experts& experts, int top_k);

 private:
  double measure(const Experts& experts, int top_k);

  Backend& backend_;
  LayerOptions options_;
  std::map<std::vector<int>, double> known_;
};

}  // namespace hostmoe::bench
