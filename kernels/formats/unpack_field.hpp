// Undoes packing for one field of a block, for all of a panel's rows at once.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/contract.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::kernels {

// The field has so many `bytes` in each row, in elements of `Width`. The rows of `out` are `stride` apart.
template <int Width>
HOSTMOE_INLINE void unpack_field(const std::byte* field, int bytes, std::byte* out, std::size_t stride) {
  constexpr int kSide = 16 / Width;
  if (bytes < 16) {
    for (int at = 0; at < bytes; at += Width) {
      HOSTMOE_UNROLL
      for (int row = 0; row < kPanelRows; ++row)
        std::memcpy(out + row * stride + at, field + at * kPanelRows + row * Width, Width);
    }
    return;
  }
  for (int next = 0; next < bytes; next += 16) {
    const int at = std::min(next, bytes - 16);  // The last square may overlap the one before.
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += kSide) {
      transpose_square<Width>(field + at * kPanelRows + row * Width, Width * kPanelRows, out + row * stride + at,
                              stride);
    }
  }
}

}  // namespace hostmoe::kernels
