// The two implementations of Multiplier.
#pragma once

#include "kernels/onednn/kind.hpp"

namespace hostmoe::kernels {

std::unique_ptr<Multiplier> make_float_matmul(int threads);

// For all other operands. The table must have MatmulKernels.
std::unique_ptr<Multiplier> make_narrow_matmul(const KernelTable& table, OneDnnKind kind, int threads);
bool has_narrow_matmul(OneDnnKind kind);

}  // namespace hostmoe::kernels
