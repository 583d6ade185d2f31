// In which format a layer holds its weights, and what that takes.
#pragma once

#include <cstddef>

#include "hostmoe/layer.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::moe {

const kernels::FormatInfo& held_format(const kernels::FormatInfo& source, const LayerOptions& options);

// The packed size of one expert, even if the options leave it in place. The description must be valid.
std::size_t packed_expert_bytes(const Experts& experts, const LayerOptions& options);

// The memory that the weights will take, beyond those that are packed already.
std::size_t weight_bytes(const Experts& experts, const LayerOptions& options);
std::size_t weight_bytes(const Projection& projection, int count, int outputs, int inputs, const LayerOptions& options);

// Throws Error if loading so many more bytes would get the process killed.
void check_free_memory(std::size_t bytes);

}  // namespace hostmoe::moe
