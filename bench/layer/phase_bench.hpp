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
  int workers = 0;  // At most so many are dealt any.
  std::optional<PhaseTiming> timing{};

  [[nodiscard]] std::string_view name() const { return moe::kPhaseNames[static_cast<std::size_t>(kind)]; }
};

struct CallReport {
  int tokens = 0;
  int skipped_slots = 0;  // This counts for each token.
  std::vector<PhaseReport> phases{};

  // The least and the most work that a worker is dealt in a phase of products, over the mean of those that take part.
  // They come from the cost model, not from this machine.
  double least_share = 1;
  double most_share = 1;
};

// Asks the schedule about a call with uniform routing. It starts no thread, and reads only the experts' sizes and
// formats.
CallReport plan_phases(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options,
                       int tokens, int skipped_slots);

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
