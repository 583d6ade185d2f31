// The kernels can prefetch weights in several ways, which give the same bits. This picks the fastest for the CPU.
#pragma once

#include <string>

#include "kernels/contract.hpp"
#include "kernels/cpu_features.hpp"

namespace hostmoe::kernels {

struct Tuning {
  Prefetch prefetch;
  std::string note;  // This tells users what was chosen, and why.
};

// HOSTMOE_PREFETCH overrides the choice. Throws Error if its value is none of the choices.
Tuning choose_tuning(const KernelTable& table, const CpuFeatures& has = detect_cpu_features());

}  // namespace hostmoe::kernels
