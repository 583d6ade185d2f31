// Joins a store to a kernel.
#pragma once

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {

// Multiplies some rows of the group's expert by the group's tokens, and applies the scales and the bias. The sums are
// laid out as in kernels::Product. `upcoming` is what the thread will read next, or null.
void multiply_group(const Call& call, const Operator& matrix, runtime::TileId id, const RouteGroup& group,
                    topology::RowRange rows, float* sums, const std::byte* upcoming);

}  // namespace hostmoe::moe
