// Undoes packing for a matrix that came as planes, so that it can be written out as its checkpoint had it.
#pragma once

#include <cstddef>

#include "kernels/planes/encodings.hpp"

namespace hostmoe::kernels {

// Writes the codes in so many packed blocks, for all of a panel's rows. The rows are `stride` apart in `out`.
void unpack_codes(const Encoding& encoding, const std::byte* packed, int blocks, std::byte* out, std::size_t stride);

// These write, for each of so many groups from the start of a packed block, the values of a panel's rows side by side.
// The scales have the encoding's held_scale_type, and each zero point is a byte.
void gather_scales(const Encoding& encoding, const std::byte* packed, int groups, std::byte* out);
void gather_zero_points(const Encoding& encoding, const std::byte* packed, int groups, std::byte* out);

// Turns such values, of `width` bytes each, into a panel's rows, which lie back to back.
void transpose_groups(const std::byte* gathered, int groups, int width, std::byte* out);

}  // namespace hostmoe::kernels
