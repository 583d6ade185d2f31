// Times calls of an in-place layer whose experts must come from the disk.
#pragma once

#include "bench/layer/disk.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

// Each figure is a median over the calls.
struct ColdTiming {
  int tokens = 0;
  int calls = 0;
  double seconds = 0;
  double needed_bytes = 0;
  double read_bytes = 0;
  double pread_seconds = 0;  // This is for as many bytes, in as many extents, alternated with the calls.
};

// It drops the files from the page cache before each call. Throws Error if they do not leave it.
ColdTiming time_cold_calls(Backend& backend, const Experts& experts, Files files, LayerOptions options, int top_k,
                           int tokens, int skipped_slots, double seconds);

}  // namespace hostmoe::bench
