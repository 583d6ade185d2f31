// Times what a CUDA stream pays for a layer on top of its compute.
#pragma once

#include <string>
#include <vector>

#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

struct HandoffTiming {
  std::string gpu;
  Handoff handoff = Handoff::automatic;
  bool graph = false;
  int threads = 0;
  double layer_seconds = 0;    // median, for a layer on the stream
  double compute_seconds = 0;  // median, for the blocking call
};

// Each hand-off that the driver runs, eager and as a graph. Throws Error without a GPU.
std::vector<HandoffTiming> time_handoffs(BackendOptions options, int hidden_size, int top_k, double seconds);

}  // namespace hostmoe::bench
