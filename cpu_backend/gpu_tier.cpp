#include "hostmoe/gpu_tier.hpp"

#include <algorithm>
#include <optional>

#include "base/errors.hpp"
#include "cpu_backend/gpu_tier/cache.hpp"
#include "cpu_backend/gpu_tier/plan.hpp"
#include "cpu_backend/gpu_tier/rate_probe.hpp"
#include "cpu_backend/gpu_tier/waves.hpp"
#include "cpu_backend/state.hpp"

namespace hostmoe {

using gpu_tier::TierLayer;

struct __attribute__((visibility("hidden"))) GpuTier::State {
  State(int device, int its_top_k) : context(device), top_k(its_top_k) {}

  [[nodiscard]] moe::Engine& engine() const { return owners.front()->usable_backend().engine; }

  [[nodiscard]] const TierLayer& layer(int index) const {
    check_range("the layer", index, 0, std::ssize(layers) - 1);
    return layers[index];
  }

  // Throws Error if it cannot be used now: work that is captured would run again in each replay.
  [[nodiscard]] cuda::Handle handle_of(Stream stream) const {
    (void)engine();
    if (context.driver().destination_of(stream.handle).graph != nullptr)
      throw invalid_argument("a GpuTier cannot use a stream that is under capture");
    return stream.handle;
  }

  void check_memory(std::span<std::byte> memory) const {
    if (context.driver().device_address(memory.data()) == 0 || context.driver().device_address(&memory.back()) == 0)
      throw invalid_argument("the memory must be the GPU's");
    if (reinterpret_cast<std::uintptr_t>(memory.data()) % alignof(std::max_align_t) != 0)
      throw invalid_argument("the memory must be aligned as an allocation is");
  }

  [[nodiscard]] gpu_tier::Waves& waves_for(const TierLayer& wanted) {
    if (!waves || waves->frames(wanted) == 0)
      throw invalid_argument("the wave memory must hold two frames, of {} bytes each", wanted.layout.bytes);
    return *waves;
  }

  [[nodiscard]] const gpu_tier::CachePolicy* policy(int index) const { return cache ? &cache->policy(index) : nullptr; }

  [[nodiscard]] GpuWay way(const TierLayer& of, int cache_frames, std::int64_t tokens, bool is_captured) const {
    if (!of.rates) return GpuWay::cpu;
    const gpu_tier::Resources resources{static_cast<int>(of.held_experts.size()), waves ? waves->frames(of) : 0,
                                        cache_frames, of.most_cache_slots};
    return gpu_tier::choose_way(*of.rates, resources, tokens, top_k, is_captured);
  }

  // The backend's meters have the sums of all its tiers. They outlive this one, and any thread may read them.
  void count(moe::Meter& meter, const GpuTierCounters& amounts) {
    counters.add(amounts);
    meter.add(amounts);
  }

  // The CPU counts each slot that names an expert, skipped ones too, so nothing has to be read back from the GPU.
  void observe_demand(int index) {
    std::vector<std::uint64_t> slots = layers[index].loaded->weights().residency().hits(false);
    const gpu_tier::CachePolicy* cached = policy(index);
    GpuTierCounters seen;
    for (int expert = 0; expert < std::ssize(slots); ++expert) {
      const std::uint64_t before = std::exchange(seen_hits[index][expert], slots[expert]);
      if (before <= slots[expert]) slots[expert] -= before;  // Otherwise the user has reset them.
      if (cached == nullptr || cached->frames() == 0) continue;
      seen.slots += slots[expert];
      if (cached->frame_of(expert)) seen.cache_hits += slots[expert];
    }
    count(*layers[index].loaded->computation().meter, seen);
    layers[index].demand.observe(slots);
  }

  void forget_hits(int index) { seen_hits[index] = layers[index].loaded->weights().residency().hits(false); }

  std::vector<std::shared_ptr<Layer::State>> owners;
  std::vector<TierLayer> layers;
  std::vector<std::vector<std::uint64_t>> seen_hits;
  gpu_tier::Context context;
  int top_k;
  moe::GpuSums counters;
  gpu_tier::CachePlan cache_plan;
  std::optional<gpu_tier::Uploader> uploader;
  std::optional<gpu_tier::Waves> waves;
  std::optional<gpu_tier::Cache> cache;
};

// A child of fork() has neither the uploader's thread nor the context, so there it all stays in memory.
void GpuTier::Release::operator()(State* state) const noexcept {
  if (!state->owners.empty() && state->owners.front()->backend->origin.inherited()) return;
  const std::unique_ptr<State> owned(state);
  try {
    const cuda::ContextScope scope = state->context.enter();
    state->cache.reset();
    state->waves.reset();
    state->uploader.reset();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has gone, and its copies with it.
  }
}

GpuTier::GpuTier(std::span<const Layer* const> layers, int top_k, int device) {
  if (layers.empty()) throw invalid_argument("a GpuTier needs a layer");
  check_range("top_k", top_k, 1, 1 << 16);
  state_.reset(new State(device, top_k));
  std::size_t largest_frame = 0;
  for (const Layer* layer : layers) {
    if (layer->state().backend != layers.front()->state().backend)
      throw invalid_argument("a GpuTier's layers must share a backend");
    const std::shared_ptr<moe::LoadedLayer>& loaded = state_->owners.emplace_back(layer->state_)->loaded;
    state_->layers.push_back(
        {loaded, layout_of(*layer), loaded->weights().residency().held_experts(), {loaded->experts(), top_k}});
    state_->seen_hits.push_back(layer->expert_hits());
    largest_frame = std::max(largest_frame, state_->layers.back().layout.bytes);
  }
  const cuda::ContextScope scope = state_->context.enter();
  state_->uploader.emplace(state_->context, state_->engine(), largest_frame);
}

GpuTier::GpuTier(GpuTier&& other) noexcept = default;
GpuTier& GpuTier::operator=(GpuTier&& other) noexcept = default;
GpuTier::~GpuTier() = default;

GpuTier::State& GpuTier::state() const {
  if (!state_) throw invalid_argument("this GpuTier has been moved from");
  (void)state_->engine();
  return *state_;
}

FrameLayout GpuTier::layout_of(const Layer& layer) {
  return gpu_tier::layout_of(layer.state().backend->engine.kernels(), *layer.state().loaded);
}

PromptSplit GpuTier::split(std::span<const int> routes, std::span<const std::uint8_t> is_on_gpu, const GpuRates& rates,
                           int wave_frames, double round_trip) {
  if (routes.size() != is_on_gpu.size()) throw invalid_argument("routes and is_on_gpu must have the same size");
  return gpu_tier::split_prompt(routes, is_on_gpu, rates, wave_frames, round_trip);
}

void GpuTier::set_wave_memory(std::span<std::byte> memory, Stream stream) {
  const cuda::ContextScope scope = state().context.enter();
  state_->waves.reset();
  if (memory.empty()) return;
  state_->check_memory(memory);
  state_->waves.emplace(state_->context, *state_->uploader, memory, state_->handle_of(stream));
}

int GpuTier::wave_frames(int layer) const { return state().waves ? state_->waves->frames(state_->layer(layer)) : 0; }

void GpuTier::upload(int layer, std::span<const int> experts, Stream stream) {
  const cuda::ContextScope scope = state().context.enter();
  const TierLayer& wanted = state_->layer(layer);
  state_->waves_for(wanted).upload(wanted, experts, state_->handle_of(stream));
}

GpuRates GpuTier::measure(int layer, Stream stream) {
  const cuda::ContextScope scope = state().context.enter();
  const TierLayer& wanted = state_->layer(layer);
  return gpu_tier::measure_rates(state_->context, state_->engine(), *state_->uploader, state_->waves_for(wanted),
                                 wanted, state_->top_k, state_->handle_of(stream));
}

void GpuTier::set_rates(int layer, const GpuRates& rates, int most_cache_slots) {
  (void)state().layer(layer);
  state_->layers[layer].rates = rates;
  state_->layers[layer].most_cache_slots = most_cache_slots;
  state_->forget_hits(layer);  // Those of the checks and the timings say nothing of the demand.
}

GpuWay GpuTier::way(int layer, std::int64_t tokens, bool is_captured) const {
  check_range("tokens", tokens, 0, std::int64_t{1} << 40);
  return state().way(state_->layer(layer), cache_place(layer).frames, tokens, is_captured);
}

bool GpuTier::run_waves(int layer, const Batch& batch, Stream stream, const std::function<void()>& fetch_inputs,
                        const std::function<void(const Wave&)>& compute) {
  State& tier = state();
  const cuda::ContextScope scope = tier.context.enter();
  const TierLayer& wanted = tier.layer(layer);
  wanted.loaded->check(batch);
  if (!wanted.rates) throw invalid_argument("layer {} has no rates", layer);
  if (batch.skipped_experts != nullptr) throw invalid_argument("a batch with waves cannot skip experts");
  gpu_tier::Waves& waves = tier.waves_for(wanted);
  const cuda::Handle handle = tier.handle_of(stream);
  // The cache's uploads are written in the background, where they would queue behind the CPU's share.
  if (tier.cache) tier.cache->finish_uploads(handle);
  const bool next_streams = layer + 1 < std::ssize(tier.layers) && way(layer + 1, batch.tokens, false) == GpuWay::waves;
  const gpu_tier::Waves::Prompt prompt{wanted,
                                       batch,
                                       fetch_inputs,
                                       tier.policy(layer),
                                       next_streams ? &tier.layers[layer + 1] : nullptr,
                                       next_streams ? tier.policy(layer + 1) : nullptr};
  const gpu_tier::Waves::Outcome outcome = waves.run(tier.engine(), prompt, handle, compute);
  tier.count(*wanted.loaded->computation().meter,
             {.streamed_experts = static_cast<std::uint64_t>(outcome.sent_experts)});
  return outcome.cpu_has_computed;
}

std::size_t GpuTier::plan_cache(std::size_t budget, bool uses_graphs) {
  state().cache_plan = gpu_tier::plan_cache(state_->layers, budget, [&](const TierLayer& layer, int frames) {
    return state_->way(layer, frames, 1, uses_graphs) == GpuWay::cache;
  });
  return state_->cache_plan.bytes;
}

void GpuTier::set_cache_memory(std::span<std::byte> memory, Stream stream) {
  State& tier = state();
  const cuda::ContextScope scope = tier.context.enter();
  tier.cache.reset();
  if (memory.empty()) return;
  if (memory.size() != tier.cache_plan.bytes)
    throw invalid_argument("the cache was planned for {} bytes, not {}", tier.cache_plan.bytes, memory.size());
  tier.check_memory(memory);
  tier.cache.emplace(tier.context, *tier.uploader, tier.layers, tier.cache_plan, memory.data(), tier.handle_of(stream),
                     [&tier](const GpuTierCounters& uploads) { tier.count(tier.engine().meters().total(), uploads); });
}

CachePlace GpuTier::cache_place(int layer) const {
  (void)state().layer(layer);
  return state_->cache ? state_->cache->place(layer) : CachePlace();
}

void GpuTier::step(Stream stream) {
  State& tier = state();
  const cuda::ContextScope scope = tier.context.enter();
  const cuda::Handle handle = tier.handle_of(stream);
  for (int layer = 0; layer < std::ssize(tier.layers); ++layer) tier.observe_demand(layer);
  if (tier.cache) tier.cache->step(handle);
}

GpuTierCounters GpuTier::counters() const { return state().counters.read(); }

}  // namespace hostmoe
