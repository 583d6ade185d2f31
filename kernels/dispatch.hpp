// Chooses the instruction set at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/tile.hpp"

namespace hostmoe::kernels {

// The targets that are built, and those of them that this CPU and operating system run; best last.
std::vector<const KernelTable*> built_tables();
std::vector<const KernelTable*> usable_tables();

// The table of that name, or else of the one in HOSTMOE_ISA, or else the best. Throws Error for one that cannot run
// here.
const KernelTable& select_table(std::string_view isa);

}  // namespace hostmoe::kernels
