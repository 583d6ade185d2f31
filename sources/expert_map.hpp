// LayerOptions::expert_map, as a description of other experts.
#pragma once

#include <span>

#include "hostmoe/weights.hpp"

namespace hostmoe::sources {

// Expert i of the result is expert map[i] of `source`, whose weights it does not copy. Both must have been validated.
Experts map_experts(const Experts& source, std::span<const int> map);

}  // namespace hostmoe::sources
