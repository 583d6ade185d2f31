#include "kernels/dispatch.hpp"

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "settings/environment.hpp"

namespace hostmoe::kernels {

extern const KernelTable kPortableTable, kSse4Table, kAvx2Table, kAvxVnniTable, kAvx512Table, kAvx512VnniTable,
    kAvx512VbmiTable, kAvx512Bf16Table, kAmxTable, kNeonDotTable, kNeonI8mmTable;

namespace {

struct Tier {
  const KernelTable* table;
  bool CpuFeatures::*needs;
  bool CpuFeatures::*pays_with = &CpuFeatures::baseline;  // Without this feature, the tier is used only if it is named.
};

// The best comes last.
constexpr Tier kTiers[] = {
    {&kPortableTable, &CpuFeatures::baseline},
#if defined(__x86_64__)
    {&kSse4Table, &CpuFeatures::sse4},
    {&kAvx2Table, &CpuFeatures::avx2},
#ifndef HOSTMOE_SANITIZED  // CMakeLists.txt says why these are then not built.
    {&kAvxVnniTable, &CpuFeatures::avx_vnni},
    {&kAvx512Table, &CpuFeatures::avx512},
    {&kAvx512VnniTable, &CpuFeatures::avx512_vnni},
    {&kAvx512VbmiTable, &CpuFeatures::avx512_vbmi},
    // On Intel's cores, the bf16 dot product takes longer than the two multiply-adds that it replaces.
    {&kAvx512Bf16Table, &CpuFeatures::avx512_bf16, &CpuFeatures::amd},
    {&kAmxTable, &CpuFeatures::amx},
#endif
#elif defined(__aarch64__)
    {&kNeonDotTable, &CpuFeatures::neon_dot},
    {&kNeonI8mmTable, &CpuFeatures::neon_i8mm},
#endif
};

// Asks the operating system for what the tier needs. Returns the reason if it refuses, and otherwise nothing.
std::string enable(const Tier& tier, const CpuFeatures& has) {
  return tier.needs == &CpuFeatures::amx ? has.enable_amx() : std::string();
}

SelectedTier best_tier(const CpuFeatures& has) {
  std::string refusal;
  for (const Tier* tier = std::end(kTiers) - 1;; --tier) {
    if (!(has.*tier->needs && has.*tier->pays_with)) continue;
    const std::string obstacle = enable(*tier, has);
    if (obstacle.empty()) return {*tier->table, refusal.empty() ? "" : refusal + ": using " + tier->table->isa};
    refusal = obstacle;
  }
}

}  // namespace

std::vector<const KernelTable*> built_tables() {
  std::vector<const KernelTable*> tables;
  for (const Tier& tier : kTiers) tables.push_back(tier.table);
  return tables;
}

SelectedTier select_tier(std::string_view isa, const CpuFeatures& has) {
  const std::optional<std::string> from_environment = isa.empty() ? settings::read("HOSTMOE_ISA") : std::nullopt;
  if (from_environment) isa = *from_environment;
  if (isa.empty()) return best_tier(has);
  const auto unavailable = [&](std::string_view cause) {
    return unsupported("instruction set '{}'{} is not available; {}", isa, from_environment ? " in HOSTMOE_ISA" : "",
                       cause);
  };
  std::vector<std::string_view> names;
  for (const Tier& tier : kTiers) {
    if (!(has.*tier.needs)) continue;
    names.emplace_back(tier.table->isa);
    if (isa != names.back()) continue;
    if (const std::string obstacle = enable(tier, has); !obstacle.empty()) throw unavailable(obstacle);
    return {*tier.table, ""};
  }
  throw unavailable(fmt::format("this CPU runs: {}", fmt::join(names, ", ")));
}

}  // namespace hostmoe::kernels
