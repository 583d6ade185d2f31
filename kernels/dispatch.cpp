#include "kernels/dispatch.hpp"

#include <fmt/format.h>

#include "hostmoe/error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hostmoe::kernels {

extern const KernelTable kPortableTable;

#ifdef __x86_64__
extern const KernelTable kAvx2Table;

namespace {

// The builtin also checks that the operating system saves the registers. Clang 14's does not know F16C.
bool runs_avx2() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace
#endif

std::vector<const KernelTable*> usable_tables() {
  std::vector<const KernelTable*> tables = {&kPortableTable};
#ifdef __x86_64__
  if (runs_avx2()) tables.push_back(&kAvx2Table);
#endif
  return tables;
}

const KernelTable& select_table(std::string_view isa) {
  const std::vector<const KernelTable*> tables = usable_tables();
  if (isa.empty()) return *tables.back();
  std::vector<std::string_view> names;
  for (const KernelTable* table : tables) {
    if (isa == table->isa) return *table;
    names.emplace_back(table->isa);
  }
  throw Error(fmt::format("instruction set '{}' is not available; this CPU runs: {}", isa, fmt::join(names, ", ")));
}

}  // namespace hostmoe::kernels
