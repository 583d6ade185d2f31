// The step that every phase of products shares: it finds a piece's activations, and has a method multiply them.
#pragma once

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {

// Multiplies the piece's rows by its group's tokens, and applies the scales and the bias. The sums are laid out as in
// kernels::Product. `upcoming` is what the thread will read next, or null.
void multiply_piece(const Call& call, const Operator& matrix, const Piece& piece, int thread, float* sums,
                    const std::byte* upcoming);

}  // namespace hostmoe::moe
