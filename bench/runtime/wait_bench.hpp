// Times hostmoe's way of waiting beside the usual ones, in turns.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

// Back to back; the GPU's work between two layers; that between two tokens; longer than anyone spins.
inline constexpr std::array kGapSeconds = {0.0, 0.2e-3, 5e-3, 80e-3};

// Of a job that needs every thread and does nothing.
struct DispatchTiming {
  int calls = 0;
  double start_median_seconds = 0;  // until the last thread has begun
  double start_p99_seconds = 0;
  double return_median_seconds = 0;  // until the call has returned
};

struct WaitTiming {
  std::string_view policy;
  int threads = 0;
  std::array<DispatchTiming, kGapSeconds.size()> after_gap{};
  double layer_seconds = 0;  // one token, the median
  double idle_cores = 0;     // for each thread beside the caller
  double sparse_cores = 0;   // the same at ten layers a second, less the time in tiles
};

// Each policy gets about `seconds` for each slow measure.
std::vector<WaitTiming> time_waits(const BackendOptions& backend, const Experts& experts, int top_k,
                                   const LayerOptions& options, double seconds);

}  // namespace hostmoe::bench
