#pragma once

#include <cstdint>

namespace hostmoe {

/// What a layer, or all of a backend, has done since it was made. A call counts when it ends, even if it fails.
struct Counters {
  std::uint64_t calls = 0;
  std::uint64_t tokens = 0;
  std::uint64_t bytes_read = 0;    ///< Of weights: each expert that a chunk uses counts once.
  std::uint64_t queued_ns = 0;     ///< From a call's submission to its start.
  std::uint64_t computing_ns = 0;  ///< From its start to its end, with the time for which others overtook it.

  /// How often a worker has gone to sleep for lack of work, and has been woken. Both are 0 for a layer.
  std::uint64_t sleeps = 0;
  std::uint64_t wake_ups = 0;
};

}  // namespace hostmoe
