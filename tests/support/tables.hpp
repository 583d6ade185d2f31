// The kernel tables that the tests of single kernels go through.
#pragma once

#include <ostream>
#include <vector>

#include "tests/support/usable_tables.hpp"

namespace hostmoe::kernels {

extern const KernelTable kPlainTables[6];

inline void PrintTo(const KernelTable* table, std::ostream* out) { *out << table->isa; }

inline std::vector<const KernelTable*> tested_tables() {
  std::vector<const KernelTable*> tables = usable_tables();
#ifdef HOSTMOE_PLAIN_TABLES
  for (const KernelTable& table : kPlainTables) tables.push_back(&table);
#endif
  return tables;
}

}  // namespace hostmoe::kernels
