// The two implementations of OneDnnTile.
#pragma once

#include "kernels/onednn/onednn_tile.hpp"

namespace hostmoe::kernels {

std::unique_ptr<OneDnnTile> make_float_matmul(int threads);

// For all other operands. The table must have MatmulKernels.
std::unique_ptr<OneDnnTile> make_narrow_matmul(const KernelTable& table, OneDnnKind kind, int threads);
bool has_narrow_matmul(OneDnnKind kind);

}  // namespace hostmoe::kernels
