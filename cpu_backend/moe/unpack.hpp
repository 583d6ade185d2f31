// Gets an expert's rows back from a layer.
#pragma once

#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {

// See Layer::unpack.
std::vector<std::byte> unpack_rows(const PackedProjection& projection, int expert);
Experts unpack(const PackedLayer& layer, int expert);

}  // namespace hostmoe::moe
