#include "advice/layer_timer.hpp"

#include <algorithm>

#include "bench/layer/ceilings.hpp"
#include "bench/layer/layer_bench.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/store/holding.hpp"

namespace hostmoe::advice {
namespace {

double seconds_for_a_route(const Layer& layer, fixtures::Shape shape, int tokens, fixtures::Random& random) {
  constexpr double kSeconds = 0.2;
  fixtures::Workload workload(shape, tokens, random);
  const std::vector<double> durations = bench::sample_for(kSeconds, 3, [&] {
    workload.reroute(random);
    return bench::seconds_for([&] { layer.forward(workload.batch()); });
  });
  return bench::median(durations) / tokens / shape.top_k;
}

}  // namespace

LayerTimer::LayerTimer(Backend& backend, LayerOptions options, bool times_prompts)
    : backend_(backend), options_(std::move(options)), times_prompts_(times_prompts) {
  options_.left_out.clear();
  options_.progress = nullptr;
  options_.from_environment = FromEnvironment::nothing();
}

RouteTimes LayerTimer::time(const Experts& experts, int top_k, Layout layout) {
  const std::vector kind = {experts.hidden_size,
                            experts.intermediate_size,
                            top_k,
                            static_cast<int>(layout),
                            static_cast<int>(experts.activation.kind),
                            static_cast<int>(experts.gate.format),
                            static_cast<int>(experts.up.format),
                            static_cast<int>(experts.down.format)};
  if (!known_.contains(kind)) known_[kind] = measure(experts, top_k, layout);
  return known_[kind];
}

// The stand-in has just enough experts to exceed the caches.
RouteTimes LayerTimer::measure(const Experts& experts, int top_k, Layout layout) {
  LayerOptions options = options_;
  options.layout = layout;
  if (layout == Layout::in_place) options.quantize_bits = 0;
  constexpr std::size_t kMostExperts = 4096;
  const std::size_t wanted = bench::CeilingProbe::uncached_bytes(topology::Topology()) /
                                 moe::packed_expert_bytes(moe::projections_of(experts), options) +
                             1;
  const int count = static_cast<int>(std::min(wanted, kMostExperts));
  const fixtures::Shape shape{experts.hidden_size, experts.intermediate_size, count, std::min(top_k, count)};
  const fixtures::Formats formats{experts.activation.gated() ? experts.gate.format : experts.up.format,
                                  experts.up.format, experts.down.format};
  bench::check_fits_memory(shape, formats);

  fixtures::Random random(1);
  Experts stand_in = fixtures::random_experts(shape, formats, random);
  stand_in.activation = experts.activation;
  if (!experts.activation.gated()) stand_in.gate = {};
  const Layer layer = backend_.load(stand_in, options);
  RouteTimes times{.decoding = seconds_for_a_route(layer, shape, 1, random)};
  if (times_prompts_) {
    // From about so many routes on, an expert is bound by arithmetic. A few such experts show that as well as all.
    constexpr int kRoutes = 48;
    fixtures::Shape few = shape;
    few.experts = std::min(count, 2 * shape.top_k);
    times.prompt = seconds_for_a_route(layer, few, kRoutes * few.experts / few.top_k, random);
  }
  return times;
}

}  // namespace hostmoe::advice
