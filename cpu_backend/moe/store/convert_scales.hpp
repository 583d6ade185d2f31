// Gives scales the type that a caller of Layer::write_experts wants.
#pragma once

#include <cstddef>

#include "sources/planes.hpp"

namespace hostmoe::moe {

// Neither array needs any alignment. E8M0 and E4M3 may be asked for only of scales that once had that type.
void convert_scales(const kernels::KernelTable& table, const std::byte* from, sources::ScaleType from_type, int count,
                    std::byte* to, sources::ScaleType to_type);

}  // namespace hostmoe::moe
