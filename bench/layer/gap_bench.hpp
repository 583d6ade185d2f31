// Times calls that have a gap before them, as beside a GPU, with and without guesses of their experts.
#pragma once

#include "fixtures/synthetic.hpp"
#include "hostmoe/options.hpp"

namespace hostmoe::bench {

enum class Caller {
  stream,  // The clock rings the doorbell in a GPU's place, and all workers wait through the gap.
  thread,  // A thread makes blocking calls, and spins through the gap on a core that it may have taken from a worker.
};

struct GapScenario {
  Caller caller;
  double gap_seconds;
  double quality;  // Each guess is right with this chance.
  int tokens;
  int top_k;
  int skipped_slots;
};

struct GapTiming {
  // A call counts from the end of its gap. Its start lasts until the last thread that takes part begins its first tile.
  struct Calls {
    double median_seconds = 0;
    double start_median_seconds = 0;
    double start_p99_seconds = 0;
  };

  GapScenario scenario;
  int threads = 0;
  std::size_t rounds = 0;
  Calls plain{};
  Calls guessed{};   // These include the time that Layer::expect takes.
  Calls repeated{};  // These use the same experts as the call before, which is the best that guesses could do.
  double share_read_ahead = 0;  // For so many of the guessed calls, the backend had not turned itself off.
  double bytes_read_ahead = 0;  // This is the mean for those calls.

  [[nodiscard]] double gain() const { return plain.median_seconds / guessed.median_seconds; }
  [[nodiscard]] double share_of_saving() const {
    return (plain.median_seconds - guessed.median_seconds) / (plain.median_seconds - repeated.median_seconds);
  }
};

// The three kinds of call take turns in random order, on a new backend. A small layer is loaded several times, so that
// no expert is still in a cache when it comes again.
GapTiming time_gaps(const BackendOptions& backend, const Experts& experts, const LayerOptions& options,
                    const GapScenario& scenario, double seconds);

}  // namespace hostmoe::bench
