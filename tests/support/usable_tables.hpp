#pragma once

#include <vector>

#include "hostmoe/error.hpp"
#include "kernels/dispatch.hpp"

namespace hostmoe::kernels {

// The tiers that this CPU and operating system run, with the best last.
inline std::vector<const KernelTable*> usable_tables() {
  std::vector<const KernelTable*> tables = built_tables();
  std::erase_if(tables, [](const KernelTable* table) {
    try {
      (void)select_tier(table->isa);
      return false;
    } catch (const Error&) {
      return true;
    }
  });
  return tables;
}

}  // namespace hostmoe::kernels
