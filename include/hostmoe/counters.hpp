#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstdint>

namespace hostmoe {

/// What a layer, or all of a backend, has done since it was made. A call counts when it ends, even if it fails. On a
/// CUDA stream, each chunk is a call.
struct Counters {
  std::uint64_t calls = 0;
  std::uint64_t tokens = 0;
  std::uint64_t bytes_read = 0;    ///< Of weights: each expert that a chunk uses counts once.
  std::uint64_t queued_ns = 0;     ///< From a call's submission to its start.
  std::uint64_t computing_ns = 0;  ///< From its start to its end, with the time for which others overtook it.

  /// How often a worker has gone to sleep for lack of work, and has been woken. Both are 0 for a layer.
  std::uint64_t sleeps = 0;
  std::uint64_t wake_ups = 0;

  std::uint64_t look_ahead_calls = 0;    ///< Calls for which experts were expected in time to be read ahead.
  std::uint64_t look_ahead_guesses = 0;  ///< The experts that were expected for those calls.
  std::uint64_t look_ahead_hits = 0;     ///< Those of them that the calls then used.

  /// The bytes that were read ahead, and how often a trial has found that it does not pay. Both are 0 for a layer.
  std::uint64_t look_ahead_bytes = 0;
  std::uint64_t look_ahead_pauses = 0;
};

}  // namespace hostmoe
