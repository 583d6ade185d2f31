#include "kernels/tuning.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "hostmoe/error.hpp"

namespace hostmoe::kernels {
namespace {

struct TunedCores {
  std::string_view name;
  bool CpuFeatures::*is;
  int least_lanes;  // It applies to tiers with vectors at least so wide.
  Prefetch prefetch;
};

// The first row that fits applies.
constexpr TunedCores kTunedCores[] = {
    // On Ice Lake, a token takes a tenth to a quarter less time than with two streams. More streams gain nothing.
    {"Intel's cores with AVX-512", &CpuFeatures::intel, 16, Prefetch::eight_streams},
    // On Zen 3, eight streams took up to 40% longer. Zen 4 and 5 have not been timed.
    {"AMD's cores", &CpuFeatures::amd, 0, Prefetch::two_streams},
    {"most cores", &CpuFeatures::baseline, 0, Prefetch::two_streams},
};

}  // namespace

Tuning choose_tuning(const KernelTable& table, const CpuFeatures& has) {
  const auto chosen = [](Prefetch prefetch, std::string_view reason) {
    return Tuning{prefetch,
                  fmt::format("weights are prefetched in {} streams, {}", static_cast<int>(prefetch), reason)};
  };
  const char* text = std::getenv("HOSTMOE_PREFETCH");  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  if (const std::string_view asked = text != nullptr ? text : ""; !asked.empty()) {
    if (asked != "2" && asked != "8") {
      throw Error(ErrorKind::invalid_argument, fmt::format("HOSTMOE_PREFETCH must be 2 or 8, not '{}'", asked));
    }
    return chosen(asked == "2" ? Prefetch::two_streams : Prefetch::eight_streams, "as HOSTMOE_PREFETCH asks");
  }
  const TunedCores& cores = *std::ranges::find_if(
      kTunedCores, [&](const TunedCores& row) { return has.*row.is && table.lanes >= row.least_lanes; });
  return chosen(cores.prefetch, fmt::format("the choice for {}", cores.name));
}

}  // namespace hostmoe::kernels
