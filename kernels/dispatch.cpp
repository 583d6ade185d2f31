#include "kernels/dispatch.hpp"

#include <fmt/format.h>

#include <cstdlib>

#include "hostmoe/error.hpp"
#include "kernels/cpu_features.hpp"

namespace hostmoe::kernels {

extern const KernelTable kPortableTable, kAvx2Table, kAvxVnniTable, kAvx512Table, kAvx512VnniTable, kNeonDotTable;

namespace {

struct Tier {
  const KernelTable* table;
  bool CpuFeatures::*needs;
};

// Best last.
constexpr Tier kTiers[] = {
    {&kPortableTable, &CpuFeatures::baseline},
#ifdef HOSTMOE_HAS_AVX2
    {&kAvx2Table, &CpuFeatures::avx2},
#endif
#ifdef HOSTMOE_HAS_AVX_VNNI
    {&kAvxVnniTable, &CpuFeatures::avx_vnni},
#endif
#ifdef HOSTMOE_HAS_AVX512
    {&kAvx512Table, &CpuFeatures::avx512},
#endif
#ifdef HOSTMOE_HAS_AVX512_VNNI
    {&kAvx512VnniTable, &CpuFeatures::avx512_vnni},
#endif
#ifdef HOSTMOE_HAS_NEON_DOT
    {&kNeonDotTable, &CpuFeatures::neon_dot},
#endif
};

}  // namespace

std::vector<const KernelTable*> built_tables() {
  std::vector<const KernelTable*> tables;
  for (const Tier& tier : kTiers) tables.push_back(tier.table);
  return tables;
}

std::vector<const KernelTable*> usable_tables() {
  const CpuFeatures has = detect_cpu_features();
  std::vector<const KernelTable*> tables;
  for (const Tier& tier : kTiers) {
    if (has.*tier.needs) tables.push_back(tier.table);
  }
  return tables;
}

const KernelTable& select_table(std::string_view isa) {
  const char* from_environment = isa.empty() ? std::getenv("HOSTMOE_ISA") : nullptr;  // NOLINT(concurrency-mt-unsafe)
  if (from_environment != nullptr) isa = from_environment;
  const std::vector<const KernelTable*> tables = usable_tables();
  if (isa.empty()) return *tables.back();
  std::vector<std::string_view> names;
  for (const KernelTable* table : tables) {
    if (isa == table->isa) return *table;
    names.emplace_back(table->isa);
  }
  throw Error(fmt::format("instruction set '{}'{} is not available; this CPU runs: {}", isa,
                          from_environment != nullptr ? " in HOSTMOE_ISA" : "", fmt::join(names, ", ")));
}

}  // namespace hostmoe::kernels
