#include "bench/layer/estimate.hpp"

#include <algorithm>

#include "bench/layer/ceilings.hpp"
#include "bench/layer/layer_bench.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::bench {

std::size_t memory_needed(const Experts& experts, const LayerOptions& options) {
  moe::validate(experts, options);
  std::size_t floats = 0;
  for (const Projection* projection : {&experts.gate, &experts.up, &experts.down})
    floats += projection->scales.size() + projection->bias.size();
  return sizeof(float) * floats + moe::weight_bytes(moe::projections_of(experts), options);
}

DecodeEstimator::DecodeEstimator(Backend& backend, LayerOptions options)
    : backend_(backend), options_(std::move(options)) {
  options_.left_out.clear();
  options_.progress = nullptr;
}

double DecodeEstimator::seconds(const Experts& experts, int top_k) {
  const std::vector kind = {experts.hidden_size,
                            experts.intermediate_size,
                            top_k,
                            static_cast<int>(experts.activation.kind),
                            static_cast<int>(experts.gate.format),
                            static_cast<int>(experts.up.format),
                            static_cast<int>(experts.down.format)};
  if (!known_.contains(kind)) known_[kind] = measure(experts, top_k);
  return known_[kind];
}

// Just enough experts to exceed the caches. If those are fewer than a token uses, the time is scaled up.
double DecodeEstimator::measure(const Experts& experts, int top_k) {
  constexpr double kSeconds = 0.2;
  constexpr std::size_t kMostExperts = 4096;
  const std::size_t wanted =
      CeilingProbe::uncached_bytes(topology::Topology()) / moe::packed_expert_bytes(moe::projections_of(experts), {}) +
      1;
  const int count = static_cast<int>(std::min(wanted, kMostExperts));
  const fixtures::Shape shape{experts.hidden_size, experts.intermediate_size, count, std::min(top_k, count)};
  const fixtures::Formats formats{experts.activation.gated() ? experts.gate.format : experts.up.format,
                                  experts.up.format, experts.down.format};
  check_fits_memory(shape, formats);

  fixtures::Random random(1);
  Experts stand_in = fixtures::random_experts(shape, formats, random);
  stand_in.activation = experts.activation;
  if (!experts.activation.gated()) stand_in.gate = {};
  const Layer layer = backend_.load(stand_in, options_);
  fixtures::Workload workload(shape, 1, random);
  const std::vector<double> durations = sample_for(kSeconds, 3, [&] {
    workload.reroute(random);
    return seconds_for([&] { layer.forward(workload.batch()); });
  });
  return median(durations) * top_k / shape.top_k;
}

}  // namespace hostmoe::bench
