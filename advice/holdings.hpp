// How the layers that stay on the CPU would hold their weights. It asks the rules that a load follows.
#pragma once

#include <vector>

#include "advice/fit.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::advice {

// Some layers of one group, which are held alike.
struct Holding {
  const LayerGroup* group;
  int layers;
  Layout layout;
  double extra_bytes = 0;  // Widening and second copies take so much for all of them.
};

// The result points into the subject's survey.
std::vector<Holding> find_holdings(const Subject& subject, const Machine& machine, const Fit& fit,
                                   const Backend& backend, const LayerOptions& options);

}  // namespace hostmoe::advice
