#include "cpu_backend/gpu_tier/plan.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "base/rounding.hpp"

namespace hostmoe::gpu_tier {
namespace {

// Waves make the host wait for the routing, which a batch as small as one of decoding should never do.
constexpr int kFewestWaveTokens = 32;

// The rates are rough, so waves must promise to take at most this share of the time.
constexpr double kMostOfTheTime = 0.8;

// The experts in the cache are those most in demand. On Granite, a quarter of them get half of the slots.
constexpr double kHitsForEachShare = 2;

double cpu_seconds(int routes, const GpuRates& rates) {
  return routes == 0 ? 0 : std::max(rates.cpu_expert, routes * rates.cpu_route);
}

double gpu_seconds(int routes, const GpuRates& rates) {
  return routes == 0 ? 0 : rates.gpu_expert + routes * rates.gpu_route;
}

std::vector<int> even_routes(std::int64_t slots, int experts) {
  std::vector<int> routes(experts, static_cast<int>(std::min<std::int64_t>(slots / experts, 1 << 30)));
  for (int expert = 0; expert < slots % experts; ++expert) ++routes[expert];
  return routes;
}

}  // namespace

// An upload takes the same time for any expert, so the GPU should get those with the most routes. Each one that it gets
// saves the CPU its arithmetic, and costs the CPU the writing and the link the copy.
PromptSplit split_prompt(std::span<const int> routes, std::span<const std::uint8_t> is_on_gpu, const GpuRates& rates,
                         int wave_frames, double round_trip) {
  std::vector<int> order;
  double cpu = 0;
  double resident = 0;
  for (int expert = 0; expert < std::ssize(routes); ++expert) {
    if (is_on_gpu[expert] != 0) {
      resident += gpu_seconds(routes[expert], rates);
    } else if (routes[expert] > 0) {
      order.push_back(expert);
      cpu += cpu_seconds(routes[expert], rates);
    }
  }
  std::ranges::stable_sort(order, std::greater(), [&](int expert) { return routes[expert]; });

  double best = std::max(cpu, resident) + (order.empty() ? 0 : round_trip);
  int best_count = 0;
  double gpu = 0;
  for (int count = 1; count <= std::ssize(order) && wave_frames > 0; ++count) {
    cpu += rates.cpu_write - cpu_seconds(routes[order[count - 1]], rates);
    gpu += gpu_seconds(routes[order[count - 1]], rates);
    // No kernel overlaps the first wave's copy but those of resident experts, and no copy overlaps the last kernel.
    const int waves = divide_up(count, wave_frames);
    const double kernels = gpu + waves * rates.gpu_call;
    const double first_copy = std::min(count, wave_frames) * rates.upload;
    const double seconds =
        std::max({cpu, count * rates.upload + kernels / waves, std::max(first_copy, resident) + kernels}) +
        (count < std::ssize(order) ? round_trip : 0);
    if (seconds < best) best = seconds, best_count = count;
  }
  order.resize(best_count);
  return {std::move(order), best};
}

// The routing is not known yet, so this assumes that it is even. Real routing is not, which only helps the GPU.
GpuWay choose_way(const GpuRates& rates, const Resources& resources, std::int64_t tokens, int top_k, bool is_captured) {
  const std::vector<int> routes = even_routes(tokens * top_k, resources.experts);
  double cpu = 0;
  double gpu = 0;
  for (const int count : routes) cpu += cpu_seconds(count, rates), gpu += gpu_seconds(count, rates);

  // Outside a graph, the host's launches may be what bounds a step. So the hits must save more than those take.
  const double cached_share = static_cast<double>(resources.cache_frames) / resources.experts;
  const double saved = std::min(kHitsForEachShare * cached_share, 1.0) * cpu;
  const bool cache_pays = resources.cache_frames > 0 && tokens * top_k <= resources.most_cache_slots && gpu < cpu &&
                          (is_captured || rates.gpu_call < saved);

  if (!is_captured && resources.wave_frames > 0 && tokens >= kFewestWaveTokens) {
    std::vector<std::uint8_t> is_on_gpu(resources.experts);
    std::fill_n(is_on_gpu.begin(), resources.cache_frames, 1);
    const double waves = split_prompt(routes, is_on_gpu, rates, resources.wave_frames).seconds + 2 * rates.gpu_call;
    if (waves < kMostOfTheTime * (cache_pays ? 1 - cached_share : 1) * cpu) return GpuWay::waves;
  }
  return cache_pays ? GpuWay::cache : GpuWay::cpu;
}

}  // namespace hostmoe::gpu_tier
