// One binary holds the kernels for several instruction sets, each in a table that we call a tier. This chooses among
// them at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/contract.hpp"
#include "kernels/cpu_features.hpp"

namespace hostmoe::kernels {

// The tiers in this binary. The best comes last.
std::vector<const KernelTable*> built_tables();

struct SelectedTier {
  const KernelTable& table;
  std::string warning;  // This is set if the CPU has a better tier that the operating system refuses.
};

// Takes the tier of that name, or else the one in HOSTMOE_ISA, or else the best. Throws Error if it cannot run here.
SelectedTier select_tier(std::string_view isa, const CpuFeatures& has = detect_cpu_features());

}  // namespace hostmoe::kernels
