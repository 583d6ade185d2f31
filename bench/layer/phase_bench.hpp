// Shows how the schedule cuts a call, and times its phases from outside, so that users' calls carry no timer.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {

struct PhaseTiming {
  double median_seconds = 0;
  double serial_seconds = 0;  // One thread takes so long to cut the phase.
  double busy_share = 0;      // The workers spend this share of the time inside tiles.
};

// One kind of phase, summed over all the chunks of a call.
struct PhaseReport {
  moe::PhaseKind kind;
  int tiles = 0;
  std::optional<PhaseTiming> timing{};

  [[nodiscard]] std::string_view name() const { return moe::kPhaseNames[static_cast<std::size_t>(kind)]; }
};

struct CallReport {
  int tokens = 0;
  std::vector<PhaseReport> phases{};

  // The fewest and the most weights that a worker is dealt, over the mean. They do not depend on this machine.
  double least_share = 0;
  double most_share = 0;
};

// Asks the schedule about a call with uniform routing. It starts no thread, and reads only the experts' sizes and
// formats.
CallReport plan_phases(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options,
                       int tokens);

class PhaseBench {
 public:
  PhaseBench(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options);

  // Adds a timing to each phase of the report.
  void time(CallReport& report, double seconds);

 private:
  moe::Engine engine_;
  moe::LoadedLayer layer_;
  int top_k_;
  fixtures::Random random_{1};
};

}  // namespace hostmoe::bench
