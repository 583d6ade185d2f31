// Turns Experts::name into the name that counters and traces show.
#pragma once

#include <string_view>

#include "cpu_backend/moe/call/meter.hpp"

namespace hostmoe::moe {

// The number comes from "layer 3", or from "layers.3" or "blk.3" in the name of a module or a tensor. The model is what
// precedes ", layer 3".
LayerName layer_name_of(std::string_view given);

}  // namespace hostmoe::moe
