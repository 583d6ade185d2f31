#include "kernels/tuning.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "settings/environment.hpp"

namespace hostmoe::kernels {
namespace {

struct TunedCores {
  std::string_view name;
  bool CpuFeatures::*is;
  Prefetch prefetch;
};

// The first row that fits applies.
constexpr TunedCores kTunedCores[] = {
    // On Ice Lake, a token takes a tenth to a quarter less time than with two streams. More streams gain nothing.
    {"Intel's cores", &CpuFeatures::intel, Prefetch::eight_streams},
    // On Zen 5, a token takes 8% less time than with two streams, in the mean of 22 formats.
    {"Zen 5 and later", &CpuFeatures::zen5_or_later, Prefetch::one_stream},
    // Eight streams took up to 40% longer on Zen 3, 25% on Zen 4 and 30% on Zen 5.
    {"AMD's cores", &CpuFeatures::amd, Prefetch::two_streams},
    {"most cores", &CpuFeatures::baseline, Prefetch::two_streams},
};

}  // namespace

Tuning choose_tuning(const KernelTable& table, const CpuFeatures& has) {
  const auto chosen = [](Prefetch prefetch, std::string_view reason) {
    const std::string streams = prefetch == Prefetch::one_stream
                                    ? "1 stream by kernels with dot products, and else in 2"
                                    : fmt::format("{} streams", static_cast<int>(prefetch));
    return Tuning{prefetch, fmt::format("weights are prefetched in {}, {}", streams, reason)};
  };
  const std::optional<int> asked = settings::read_as<int>("HOSTMOE_PREFETCH");
  if (table.lanes < kLanesForPrefetchChoice) return chosen(Prefetch::two_streams, "the only way on this tier");
  if (asked) return chosen(static_cast<Prefetch>(*asked), "as HOSTMOE_PREFETCH asks");
  const TunedCores& cores = *std::ranges::find_if(kTunedCores, [&](const TunedCores& row) { return has.*row.is; });
  return chosen(cores.prefetch, fmt::format("the choice for {}", cores.name));
}

}  // namespace hostmoe::kernels
