// The layer in double precision over the decoded weights: the truth for the tests and the benchmark's self-check.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "hostmoe/weights.hpp"

namespace hostmoe::bench {

double reference_activation(const Activation& activation, double gate, double up);

// The outputs of some tokens, one after another. The other arrays have a row for each too.
std::vector<double> reference_output(const Experts& experts, std::span<const float> hidden_states,
                                     std::span<const std::int32_t> expert_ids, std::span<const float> router_weights);

// |actual - expected| / |expected| in the L2 norm; infinite if anything is not finite.
double relative_error(std::span<const float> actual, std::span<const double> expected);

}  // namespace hostmoe::bench
