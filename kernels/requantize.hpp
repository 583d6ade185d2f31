// Rounds float weights to Q8_0 or Q4_0 when a layer is loaded.
#pragma once

#include "kernels/registry.hpp"

namespace hostmoe::kernels {

// `to` is q8_0 or q4_0. A last partial block is filled with zeros.
void requantize_row(const FormatInfo& from, const std::byte* row, int columns, const FormatInfo& to, std::byte* out);

}  // namespace hostmoe::kernels
