// Undoes packing for one field of a block, for all of a panel's rows at once.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/formats/layout.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::kernels {

// Asks for as many bytes as are being read, but further on.
HOSTMOE_INLINE void request_ahead(const std::byte* read, int bytes) {
  constexpr int kLead = 8192;  // Panels lie back to back, and so many bytes take longer than a cache miss.
  HOSTMOE_UNROLL
  for (int line = 0; line < bytes; line += kCacheLine) request_line(bits_as<std::uintptr_t>(read) + line + kLead);
}

// The field has so many `bytes` in each row, in elements of `Width`. The rows of `out` are `stride` apart.
template <int Width>
HOSTMOE_INLINE void unpack_field(const std::byte* field, int bytes, std::byte* out, std::size_t stride) {
  constexpr int kSide = 16 / Width;
  if (bytes < 16) {
    request_ahead(field, bytes * kPanelRows);
    for (int at = 0; at < bytes; at += Width) {
      HOSTMOE_UNROLL
      for (int row = 0; row < kPanelRows; ++row)
        std::memcpy(out + row * stride + at, field + at * kPanelRows + row * Width, Width);
    }
    return;
  }
  for (int next = 0; next < bytes; next += 16) {
    const int at = std::min(next, bytes - 16);  // The last square may overlap the one before.
    request_ahead(field + next * kPanelRows, 16 * kPanelRows);
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += kSide) {
      transpose_square<Width>(field + at * kPanelRows + row * Width, Width * kPanelRows, out + row * stride + at,
                              stride);
    }
  }
}

}  // namespace hostmoe::kernels
