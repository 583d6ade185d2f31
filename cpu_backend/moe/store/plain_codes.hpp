// Takes the codes out of packed blocks, and gives them the order and the sign that a safetensors checkpoint has.
#pragma once

#include <cstddef>

#include "kernels/registry.hpp"
#include "sources/planes.hpp"

namespace hostmoe::moe {

// Writes so many blocks of all of a panel's rows, which are `stride` apart in `out`.
void unpack_plain_codes(const kernels::FormatInfo& format, const sources::Planes& planes, const std::byte* packed,
                        int blocks, std::byte* out, std::size_t stride);

}  // namespace hostmoe::moe
