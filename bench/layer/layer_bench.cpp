#include "bench/layer/layer_bench.hpp"

#include <cstdint>
#include <set>
#include <utility>

#include "base/errors.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "kernels/dispatch.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::bench {
namespace {

void check_available(double bytes, std::string_view what, std::string_view advice) {
  if (const auto available = static_cast<double>(topology::read_free_memory().value_or(UINT64_MAX));
      bytes > available) {
    throw Error(ErrorKind::out_of_memory,
                fmt::format("{} {:.1f} GB and {:.1f} GB are free: {}", what, bytes / 1e9, available / 1e9, advice));
  }
}

// Rounding activations twice costs 0.003 in bf16 and about 0.01 in 8 bits, and so does rounding weights to 8 bits; to 4
// bits, 0.15.
double tolerance_of(const Experts& experts, const LayerOptions& options) {
  const auto is_float = [](const Projection& projection) { return kernels::format_info(projection.format).is_float; };
  const Projection& gate = experts.activation.gated() ? experts.gate : experts.up;
  if (options.quantize_bits != 0 && (is_float(gate) || is_float(experts.up) || is_float(experts.down)))
    return options.quantize_bits == 8 ? 0.04 : 0.3;
  const auto is_exact = [](const Projection& projection) {
    return projection.format == Format::f32 || projection.format == Format::f16;
  };
  if (options.precise || (is_exact(gate) && is_exact(experts.up) && is_exact(experts.down))) return 1e-4;
  return is_float(gate) && is_float(experts.up) && is_float(experts.down) ? 0.01 : 0.03;
}

}  // namespace

void check_fits_memory(fixtures::Shape shape, fixtures::Formats formats) {
  const std::size_t bytes =
      moe::weight_bytes(moe::projections_of(fixtures::experts_without_weights(shape, formats)), {});
  check_available(2 * static_cast<double>(bytes), "the weights and their packed copy need",
                  "use --shape with fewer experts");
}

LayerBench::LayerBench(Backend& backend, Experts experts, int top_k, const LayerOptions& options)
    : experts_(std::move(experts)),
      shape_{experts_.hidden_size, experts_.intermediate_size, experts_.count, top_k},
      tolerance_(tolerance_of(experts_, options)),
      probe_(backend.info().workers) {
  constexpr std::size_t kMostCopies = 16384;  // each is a mapping, and Linux allows 65,530 by default
  layer_bytes_ = moe::packed_expert_bytes(moe::projections_of(experts_), options) * experts_.count;
  const kernels::KernelTable& table = kernels::select_tier(backend.info().isa).table;
  for (const moe::GivenProjection& given : moe::projections_of(experts_)) {
    const kernels::FormatKernels own = table.format(moe::held_format(given, options).wide_index);
    peak_loops_.push_back((options.precise ? own.precise : own.usual).peak);
  }
  do {
    layers_.push_back(backend.load(experts_, options));
  } while (layout() != Layout::in_place && copies() * layers_.front().weight_bytes() < probe_.uncached_bytes() &&
           copies() < kMostCopies);
  if (options.layout == Layout::automatic) layer_bytes_ += layers_.front().extra_bytes();
}

// The projections have equally many operations.
double LayerBench::peak_operations_per_second() const {
  double seconds_for_one = 0;
  for (const kernels::PeakLoop loop : std::set(peak_loops_.begin(), peak_loops_.end())) {
    seconds_for_one += static_cast<double>(std::ranges::count(peak_loops_, loop)) / probe_.operations_per_second(loop);
  }
  return static_cast<double>(peak_loops_.size()) / seconds_for_one;
}

double LayerBench::check(fixtures::Workload& workload) const {
  constexpr int kCheckedTokens = 4;  // the reference takes a tenth of a second for each
  layers_.front().forward(workload.batch());
  const double error = workload.error(experts_, (workload.tokens + kCheckedTokens - 1) / kCheckedTokens);
  if (error > tolerance_) {
    throw other_error("the result for {} tokens is off the reference by {:.3g}; the limit is {}", workload.tokens,
                      error, tolerance_);
  }
  return error;
}

LayerTiming LayerBench::run(int tokens, int skipped_slots, double seconds) {
  check_available(2.0 * sizeof(float) * tokens * (shape_.hidden + shape_.top_k), "the batch needs", "use fewer tokens");
  fixtures::Workload workload(shape_, tokens, random_);
  LayerTiming timing{.tokens = tokens, .error = check(workload)};
  workload.skipped_slots = skipped_slots;
  const double read_before = probe_.read_bytes_per_second();
  const double peak_before = peak_operations_per_second();

  double active_experts = 0;
  const std::vector<double> durations = sample_for(seconds, 3, [&] {
    workload.reroute(random_);
    active_experts += workload.active_experts();
    const Layer& layer = layers_[timing.calls++ % copies()];
    return seconds_for([&] { layer.forward(workload.batch()); });
  });

  const auto settle = [&](double before, double after) {
    timing.drift = std::max({timing.drift, before / after, after / before});
    return std::max(before, after);
  };
  timing.peak_operations_per_second = settle(peak_before, peak_operations_per_second());
  timing.read_bytes_per_second = settle(read_before, probe_.read_bytes_per_second());

  const bool gated = experts_.activation.gated();
  const double bytes = static_cast<double>(layer_bytes_) / shape_.experts;
  timing.median_seconds = median(durations);
  timing.p99_seconds = percentile(durations, 99);
  timing.weight_bytes_per_second = active_experts / timing.calls * bytes / timing.median_seconds;
  timing.operations_per_second = (gated ? 6.0 : 4.0) * shape_.hidden * shape_.intermediate *
                                 (shape_.top_k - skipped_slots) * tokens / timing.median_seconds;
  return timing;
}

}  // namespace hostmoe::bench
