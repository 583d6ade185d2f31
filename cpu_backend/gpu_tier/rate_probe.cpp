#include "cpu_backend/gpu_tier/rate_probe.hpp"

#include <algorithm>
#include <chrono>
#include <limits>

#include "base/rounding.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"

namespace hostmoe::gpu_tier {
namespace {

constexpr int kRounds = 3;
constexpr std::size_t kReadBytes = 1 << 30;  // This is more than any L3 cache holds.
constexpr std::size_t kComputedBytes = 128 << 20;
constexpr int kManyRoutes = 64;

// The best round counts, because the first pays for page faults, and any may meet another program.
template <class Work>
double least_seconds(Work work) {
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    work();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

// The seconds for each expert, in a call that gives so many routes to about so many bytes of them.
double time_experts(moe::Engine& engine, const TierLayer& layer, int top_k, std::size_t bytes, int routes) {
  const std::size_t experts = std::min(divide_up(bytes, layer.layout.bytes), layer.held_experts.size());
  const std::size_t tokens = divide_up<std::size_t>(experts * routes, top_k);
  std::vector<std::int32_t> ids(tokens * top_k, -1);
  for (std::size_t slot = 0; slot < experts * routes; ++slot) ids[slot] = layer.held_experts[slot % experts];
  const std::vector<float> states(tokens * layer.loaded->hidden_size(), 0.5F);
  const std::vector<float> weights(ids.size(), 1);
  std::vector<float> output(states.size());
  const Batch batch{static_cast<std::int64_t>(tokens), top_k, states.data(), ids.data(), weights.data(), output.data()};
  const double seconds = least_seconds([&] {
    moe::ForwardJob job(engine.workspace(), layer.loaded->computation(), batch);
    engine.pool().run(job);
    job.rethrow();
  });
  return seconds / static_cast<double>(experts);
}

}  // namespace

GpuRates measure_rates(const Context& context, moe::Engine& engine, const Uploader& uploader, Waves& waves,
                       const TierLayer& layer, int top_k, cuda::Handle stream) {
  GpuRates rates{.cpu_expert = time_experts(engine, layer, top_k, kReadBytes, 1),
                 .cpu_route = time_experts(engine, layer, top_k, kComputedBytes, kManyRoutes) / kManyRoutes,
                 .cpu_write = std::numeric_limits<double>::infinity()};
  const int frames = waves.frames(layer);
  const Context::Owned arrived = context.new_event();
  std::vector<int> experts = layer.held_experts;
  const double seconds = least_seconds([&] {
    const auto before = uploader.writing_time();
    waves.upload(layer, std::span(experts).first(frames), stream);
    context.driver().record(arrived.get(), stream);
    context.driver().wait(arrived.get());
    rates.cpu_write = std::min(rates.cpu_write, (uploader.writing_time() - before).count() / frames);
    std::rotate(experts.begin(), experts.begin() + frames, experts.end());
  });
  rates.upload = seconds / frames;
  return rates;
}

}  // namespace hostmoe::gpu_tier
