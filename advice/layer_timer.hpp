// Times this machine's workers on random weights of a layer's shape and formats, so that no weights need be there.
#pragma once

#include <map>
#include <vector>

#include "hostmoe/backend.hpp"

namespace hostmoe::advice {

// Seconds for each route, which is one token through one expert.
struct RouteTimes {
  double decoding = 0;  // The expert has no other token, and comes from memory.
  double prompt = 0;    // It has many.
};

class LayerTimer {
 public:
  // Without `times_prompts`, that time is left at 0.
  LayerTimer(Backend& backend, LayerOptions options, bool times_prompts);

  // It measures once for each kind of layer. Throws Error if even a few of its experts exceed the free memory.
  RouteTimes time(const Experts& experts, int top_k, Layout layout);

 private:
  RouteTimes measure(const Experts& experts, int top_k, Layout layout);

  Backend& backend_;
  LayerOptions options_;
  bool times_prompts_;
  std::map<std::vector<int>, RouteTimes> known_;
};

}  // namespace hostmoe::advice
