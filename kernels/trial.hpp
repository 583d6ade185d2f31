// Times a rival of the built-in kernel on this CPU, to find from how many tokens it pays.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "kernels/multiplier.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::kernels {

struct Contender {
  Multiplier& multiplier;
  const InputCodec& input;
};

struct TrialProduct {
  const FormatInfo& format;
  ExpandKernel expand;
  int columns;
  int thread;  // No call may be using it.
};

struct TrialTimes {
  int tokens;
  double builtin_seconds;
  double rival_seconds;
};

// For a tile whose weights are in the cache, from the fewest tokens to the most. It takes some milliseconds.
using TrialResult = std::array<TrialTimes, 4>;
TrialResult time_trial(const TrialProduct& product, const Contender& builtin, const Contender& rival);

// The fewest tokens from which the rival always wins clearly, once `weight_bytes` must come from memory.
std::optional<int> break_even(const TrialResult& times, std::size_t weight_bytes);

using Trial = TrialResult (*)(const TrialProduct& product, const Contender& builtin, const Contender& rival);

}  // namespace hostmoe::kernels
