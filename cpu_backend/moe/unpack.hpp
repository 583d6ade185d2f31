// Gets an expert's rows back from a layer.
#pragma once

#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {

// See Layer::unpack.
Experts unpack(const PackedLayer& layer, int expert);

}  // namespace hostmoe::moe
