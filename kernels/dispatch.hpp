// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/contract.hpp"
#include "kernels/cpu_features.hpp"

namespace hostmoe::kernels {

// The targets that are built, and those of them that this CPU and operating system run; best last.
std::vector<const KernelTable*> built_tables();
std::vector<const KernelTable*> usable_tables();

struct SelectedTier {
  const KernelTable& table;
  std::string warning;  // if the CPU has a better one that cannot be used
};

// The table of that name, or else of the one in HOSTMOE_ISA, or else the best. Throws Error for one that cannot run
// here.
SelectedTier select_tier(std::string_view isa, const CpuFeatures& has = detect_cpu_features());

}  // namespace hostmoe::kernels
