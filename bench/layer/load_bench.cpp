#include "bench/layer/load_bench.hpp"

#include <utility>

#include "bench/statistics.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::bench {

LoadTiming time_load(Backend& backend, const std::filesystem::path& path, const std::optional<Activation>& activation,
                     LayerOptions options) {
  const auto progress = std::exchange(options.progress, nullptr);
  const Clock::time_point start = Clock::now();
  const Checkpoint checkpoint = Checkpoint::open(path);
  const std::vector<int> numbers = checkpoint.layers();
  if (numbers.empty()) (void)checkpoint.experts(0);  // throws the cause

  LoadTiming timing;
  std::vector<Layer> layers;
  for (const int number : numbers) {
    const Experts experts = checkpoint.experts(number, activation);
    timing.weight_bytes += layers.emplace_back(backend.load(experts, options)).weight_bytes();
    if (layers.back().layout() != Layout::in_place)
      timing.source_bytes += moe::weight_bytes(moe::projections_of(experts), {});
    ++timing.layers;
    if (progress) progress(timing.layers, static_cast<int>(numbers.size()));
  }
  timing.seconds = seconds_since(start);
  timing.peak_resident_bytes = topology::read_peak_resident_bytes();
  return timing;
}

}  // namespace hostmoe::bench
