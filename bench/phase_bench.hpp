// Times the phases of the forward loop, from outside: calls that users make carry no timer.
#pragma once

#include <string_view>
#include <vector>

#include "bench/synthetic.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::bench {

struct PhaseTiming {
  std::string_view name;
  int tiles = 0;
  double median_seconds = 0;
  double serial_seconds = 0;  // the part that one thread takes to plan the phase
  double busy_share = 0;      // of the workers' time, inside tiles
};

struct PhaseTimings {
  int tokens = 0;
  std::vector<PhaseTiming> phases;

  // The weights dealt to a worker in one call, over the mean. They depend on the plan alone, not on this machine.
  double least_share = 0;
  double most_share = 0;
};

class PhaseBench {
 public:
  PhaseBench(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options);

  PhaseTimings run(int tokens, double seconds);

 private:
  moe::Engine engine_;
  moe::PackedLayer layer_;
  int top_k_;
  Random random_{1};
};

}  // namespace hostmoe::bench
