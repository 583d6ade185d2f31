// In a kernel's place, the stream copies out the frames that a kernel would read at that moment. The reference then
// computes from those copies, so a frame that arrives late or is overwritten early gives a wrong sum.
#include <cstring>
#include <deque>
#include <numeric>

#include "fixtures/reference.hpp"
#include "tests/cpu_backend/cuda/fixture.hpp"
#include "tests/support/watched_folder.hpp"

namespace hostmoe::test {
namespace {

constexpr Shape kTierShape{64, 32, 16, 2};
constexpr int kLayers = 3;
constexpr int kWaveFrames = 2;
constexpr int kCacheFrames = 4;
constexpr GpuRates kAllStreamed{.cpu_expert = 1, .cpu_route = 1, .upload = 1e-6};
constexpr GpuRates kHalfStreamed{.cpu_expert = 1, .upload = 1};

// Refuses the copies of experts for as long as it lives, and lets the shorter ones of tables through.
class BrokenLink {
 public:
  BrokenLink() : previous_(simulated()->limit_copies(4096)) {}
  BrokenLink(const BrokenLink&) = delete;
  BrokenLink& operator=(const BrokenLink&) = delete;
  ~BrokenLink() { simulated()->limit_copies(previous_); }

 private:
  std::size_t previous_;
};

class OrderingTest : public testing::Test {
 protected:
  // What a kernel has seen of a bank, and each slot's frame in it, or -1.
  struct Sight {
    std::span<std::byte> bank;
    std::vector<std::int32_t> frames{};
  };

  OrderingTest() {
    std::vector<const Layer*> pointers;
    for (int i = 0; i < kLayers; ++i) {
      experts.push_back(random_experts(kTierShape, Format::f32, random));
      pointers.push_back(&layers.emplace_back(backend.load(experts.back(), {.precise = true})));
    }
    tier.emplace(pointers, kTierShape.top_k);
    layout = GpuTier::layout_of(layers[0]);
    waves = device_memory(std::size_t{2} * kWaveFrames * layout.bytes);
    tier->set_wave_memory(waves, stream);
    set_rates(kAllStreamed);
  }

  std::span<std::byte> device_memory(std::size_t bytes) {
    return {static_cast<std::byte*>(gpu.allocate(bytes)), bytes};
  }

  void set_rates(const GpuRates& rates) {
    for (int i = 0; i < kLayers; ++i) tier->set_rates(i, rates);
  }

  void start_cache() {
    cache = device_memory(tier->plan_cache((kLayers * kCacheFrames + 1) * layout.bytes, true));
    tier->set_cache_memory(cache, stream);
    ASSERT_EQ(tier->cache_place(0).frames, kCacheFrames);
  }

  // Allocating would wait for the stream, so this memory is there beforehand.
  std::span<std::byte> take_pinned(std::size_t bytes) {
    const std::span<std::byte> taken = unused.first(bytes);
    unused = unused.subspan(bytes);
    return taken;
  }

  std::span<std::byte> look_at(const std::byte* memory, std::size_t bytes) {
    const std::span<std::byte> seen = take_pinned(bytes);
    gpu.copy(stream, seen.data(), memory, bytes);
    return seen;
  }

  // The error of the CPU's output and the kernels' together.
  [[nodiscard]] double error_of(int layer, const Workload& work, const std::vector<Sight>& sights) const {
    std::vector<float> sum = work.output;
    for (const Sight& sight : sights) {
      const std::size_t frames = sight.bank.size() / layout.bytes;
      const std::size_t stride = layout.gate_up.codes.bytes;
      const auto first = sight.bank.subspan(frames * layout.gate_up.codes.offset, frames * stride);
      const Experts seen{.count = static_cast<int>(frames),
                         .hidden_size = kTierShape.hidden,
                         .intermediate_size = kTierShape.intermediate,
                         .gate = {.data = first.first(first.size() - stride / 2), .expert_stride = stride},
                         .up = {.data = first.subspan(stride / 2), .expert_stride = stride},
                         .down = {.data = sight.bank.subspan(frames * layout.down.codes.offset)}};
      const std::vector<double> part =
          fixtures::reference_output(seen, work.hidden_states, sight.frames, work.router_weights);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += static_cast<float>(part[i]);
    }
    return fixtures::relative_error(sum, work.expected(experts[layer]));
  }

  // `before_kernel` can hold the stream, as a slow kernel would.
  std::vector<Sight> run_waves(
      int layer, Workload& work, const std::function<void()>& before_kernel = [] {}) {
    std::vector<Sight> sights;
    // The inputs are wrong until they are fetched, and so is an output that is not written.
    const std::vector<float> states = work.hidden_states;
    std::ranges::fill(work.hidden_states, 0.0F);
    std::ranges::fill(work.output, 12345.0F);
    const auto fetch = [&] { std::ranges::copy(states, work.hidden_states.begin()); };
    const bool has_output = tier->run_waves(layer, work.batch(), stream, fetch, [&](const Wave& wave) {
      before_kernel();
      const std::size_t half = waves.size() / 2;
      Sight& sight = sights.emplace_back(
          Sight{wave.bank == Wave::kCache ? look_at(&cache[tier->cache_place(layer).bank], kCacheFrames * layout.bytes)
                                          : look_at(&waves[wave.bank * half], half),
                std::vector<std::int32_t>(work.expert_ids.size(), -1)});
      for (std::size_t i = 0; i < wave.slots.size(); ++i) sight.frames[wave.slots[i]] = wave.frames[i];
    });
    fetch();
    if (!has_output) std::ranges::fill(work.output, 0.0F);
    return sights;
  }

  // Returns how many kernels ran.
  std::size_t expect_prompt_is_right(const std::function<void()>& before_kernel = [] {}) {
    std::deque<Workload> works;
    std::vector<std::vector<Sight>> sights;
    sights.reserve(kLayers);
    for (int i = 0; i < kLayers; ++i)
      sights.push_back(run_waves(i, works.emplace_back(kTierShape, 90, random), before_kernel));
    gpu.synchronize(stream);
    std::size_t kernels = 0;
    for (int i = 0; i < kLayers; ++i) {
      EXPECT_LT(error_of(i, works[i], sights[i]), kPreciseLimit) << "layer " << i;
      kernels += sights[i].size();
    }
    return kernels;
  }

  Gpu gpu;
  Stream stream = gpu.new_stream();
  std::span<std::byte> unused = gpu.allocate_pinned<std::byte>(64 << 20);
  Random random{5};
  Backend backend;
  std::vector<Experts> experts;
  std::deque<Layer> layers;
  FrameLayout layout;
  std::span<std::byte> waves;
  std::span<std::byte> cache;
  std::optional<GpuTier> tier;
};

TEST_F(OrderingTest, EveryRouteIsComputedOnceWhateverTheSplit) {
  EXPECT_EQ(expect_prompt_is_right(), kLayers * kTierShape.experts / kWaveFrames);
  EXPECT_EQ(tier->counters().streamed_experts, kLayers * kTierShape.experts);
  EXPECT_EQ(backend.counters().calls, 0);
  const std::vector<std::uint64_t> hits = layers[0].expert_hits();
  EXPECT_EQ(std::accumulate(hits.begin(), hits.end(), std::uint64_t{0}), 90 * kTierShape.top_k);

  set_rates(kHalfStreamed);
  expect_prompt_is_right();
  EXPECT_GT(backend.counters().bytes_read, 0);
  EXPECT_GT(tier->counters().streamed_experts, kLayers * kTierShape.experts);

  start_cache();
  for (int prompt = 0; prompt < 3; ++prompt) {
    expect_prompt_is_right();
    tier->step(stream);
  }
}

TEST_F(OrderingTest, ASlowKernelKeepsItsWave) {
  std::deque<Gate> gates;
  for (int i = 0; i < kLayers * kTierShape.experts / kWaveFrames; ++i) gates.emplace_back(gpu);
  std::atomic<std::size_t> held{0};
  const std::jthread slow_gpu([&](const std::stop_token& stop) {
    for (std::size_t next = 0; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
      if (next < held) gates[next++].open();
    }
  });
  expect_prompt_is_right([&] { gates.at(held++).hold(stream); });
}

TEST_F(OrderingTest, TheNextLayersFirstWavesAreSentAhead) {
  Workload work(kTierShape, 90, random);
  run_waves(0, work);
  EXPECT_EQ(tier->counters().streamed_experts, kTierShape.experts + 2 * kWaveFrames);
  // Those waves are of no use to another layer.
  const std::vector<Sight> sights = run_waves(2, work);
  gpu.synchronize(stream);
  EXPECT_LT(error_of(2, work, sights), kPreciseLimit);
}

TEST_F(OrderingTest, AFailedKernelOrUploadLeavesTheTierUsable) {
  Workload work(kTierShape, 90, random);
  int kernels = 0;
  const auto fail_third = [&] {
    if (++kernels == 3) throw Error(ErrorKind::out_of_memory, "the GPU is full");
  };
  EXPECT_TRUE(fails_with([&] { run_waves(0, work, fail_third); }, {"the GPU is full"}));
  expect_prompt_is_right();

  if (simulated() == nullptr) return;
  {
    const BrokenLink broken;
    EXPECT_TRUE(fails_with([&] { run_waves(0, work); }, {"cuMemcpyAsync"}));
  }
  expect_prompt_is_right();
}

TEST_F(OrderingTest, MisuseIsRefused) {
  Workload work(kTierShape, 40, random);
  EXPECT_TRUE(fails_with([&] { run_waves(kLayers, work); }, {"the layer must be between"}));
  work.expert_ids[7] = 99;
  EXPECT_TRUE(fails_with([&] { run_waves(0, work); }, {"99"}));
  std::vector<std::byte> pageable(waves.size());
  EXPECT_TRUE(fails_with([&] { tier->set_wave_memory(pageable, stream); }, {"must be the GPU's"}));
  EXPECT_TRUE(fails_with([&] { tier->set_cache_memory(waves, stream); }, {"planned for 0 bytes"}));
  (void)gpu.capture(stream, [&] { EXPECT_TRUE(fails_with([&] { tier->step(stream); }, {"under capture"})); });
}

TEST_F(OrderingTest, RatesAreMeasured) {
  const GpuRates rates = tier->measure(0, stream);
  for (const double seconds : {rates.cpu_expert, rates.cpu_route, rates.cpu_write, rates.upload})
    EXPECT_TRUE(seconds > 0 && std::isfinite(seconds));
}

// The folder comes first, so that the backend finds it.
class WatchedTierTest : protected WatchedFolder, public OrderingTest {};

TEST_F(WatchedTierTest, ItsCountersReachTheFilesAndOutliveIt) {
  start_cache();
  expect_prompt_is_right();
  tier->step(stream);
  const GpuTierCounters own = tier->counters();
  ASSERT_GT(own.cache_hits, 0);
  tier.reset();
  const nlohmann::json counters = watched_counters();
  EXPECT_EQ(counters["gpu_slots"], kLayers * 90 * kTierShape.top_k);
  EXPECT_EQ(counters["layers"][1]["gpu_slots"], 90 * kTierShape.top_k);
  EXPECT_EQ(counters["gpu_cache_hits"], own.cache_hits);
  EXPECT_EQ(counters["gpu_cache_uploads"], kLayers * kCacheFrames);
  EXPECT_EQ(counters["gpu_failed_uploads"], 0);
  EXPECT_EQ(counters["gpu_streamed_experts"], own.streamed_experts);
  EXPECT_DOUBLE_EQ(counters["gpu_cache_hit_rate"],
                   static_cast<double>(own.cache_hits) / static_cast<double>(own.slots));
}

TEST_F(OrderingTest, ATraceNamesTheLayerOfACallOnAStream) {
  Workload work(kTierShape, 3, random);
  const auto pinned = [&](const auto& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    return std::memcpy(take_pinned(bytes.size()).data(), bytes.data(), bytes.size());
  };
  backend.start_trace();
  layers[1].enqueue({.tokens = work.tokens,
                     .top_k = kTierShape.top_k,
                     .hidden_states = {pinned(work.hidden_states), DType::f32},
                     .expert_ids = {pinned(work.expert_ids), DType::i32},
                     .router_weights = {pinned(work.router_weights), DType::f32},
                     .output = {pinned(work.output), DType::f32}},
                    stream);
  layers[1].join(stream);
  gpu.synchronize(stream);
  const std::string trace = backend.stop_trace();
  EXPECT_NE(trace.find(R"("cat":"stream call","name":"unnamed 2","args":{"tokens":3})"), std::string::npos) << trace;
}

// One graph decodes for layer 1, as a runtime's would. Its kernel copies out the table and the bank.
class DecodingTest : public OrderingTest {
 protected:
  static constexpr int kTokens = 24;

  struct Step {
    Workload work;
    std::span<std::byte> seen;
  };

  void SetUp() override {
    // An expert then takes four times as long as a step's inputs, so steps do run while it is on its way.
    if (simulated() != nullptr) simulated()->slow_uploads(std::chrono::nanoseconds(100));
    if (simulated() != nullptr) simulated()->allow_snapshots(kCacheFrames * layout.bytes);
    start_cache();
    place = tier->cache_place(1);
    const auto decode = [&] {
      layers[1].enqueue({.tokens = kTokens,
                         .top_k = kTierShape.top_k,
                         .hidden_states = {states.data(), DType::f32},
                         .expert_ids = {ids.data(), DType::i32},
                         .router_weights = {weights.data(), DType::f32},
                         .output = {seen.data(), DType::f32},
                         .skipped_experts = reinterpret_cast<const std::uint8_t*>(&cache[place.mask])},
                        stream);
      gpu.copy(stream, &seen[states.size()], &cache[place.table], table_bytes);
      gpu.copy(stream, &seen[states.size() + table_bytes], &cache[place.bank], kCacheFrames * layout.bytes);
      layers[1].join(stream);
    };
    send_inputs(Workload(kTierShape, kTokens, random));
    decode();
    gpu.synchronize(stream);
    graph = gpu.capture(stream, decode);
  }

  void TearDown() override {
    if (simulated() != nullptr) simulated()->slow_uploads({});
  }

  void send_inputs(const Workload& work) {
    const auto send = [&](std::span<std::byte> to, const auto& values) {
      const std::span<std::byte> pinned = take_pinned(to.size());
      std::memcpy(pinned.data(), values.data(), to.size());
      gpu.copy(stream, to.data(), pinned.data(), to.size());
    };
    send(states, work.hidden_states);
    send(ids, work.expert_ids);
    send(weights, work.router_weights);
  }

  // Most tokens choose among four experts, from that one on. It does not wait for the stream.
  void enqueue_step(int favourite) {
    Workload work(kTierShape, kTokens, random);
    for (int slot = 8; slot < std::ssize(work.expert_ids); ++slot)
      work.expert_ids[slot] = (favourite + slot % 4) % kTierShape.experts;
    tier->step(stream);
    send_inputs(work);
    gpu.launch(graph, stream);
    steps.push_back({std::move(work), look_at(seen.data(), seen.size())});
  }

  // Returns how many of the last step's slots were hits.
  int expect_steps_are_right() {
    gpu.synchronize(stream);
    int hits = 0;
    for (Step& step : std::exchange(steps, {})) {
      std::memcpy(step.work.output.data(), step.seen.data(), states.size());
      const auto* table = reinterpret_cast<const std::int32_t*>(&step.seen[states.size()]);
      Sight sight{step.seen.subspan(states.size() + table_bytes)};
      for (const int id : step.work.expert_ids) sight.frames.push_back(table[id] == kCacheFrames ? -1 : table[id]);
      hits = static_cast<int>(std::ranges::count_if(sight.frames, [](int frame) { return frame >= 0; }));
      EXPECT_LT(error_of(1, step.work, {sight}), kPreciseLimit);
    }
    return hits;
  }

  // The memory of each step is taken back, since there may be many.
  bool eventually_hits(int favourite) {
    return eventually([&] {
      const std::span<std::byte> before = unused;
      enqueue_step(favourite);
      const int hits = expect_steps_are_right();
      unused = before;
      return hits >= kTokens * kTierShape.top_k - 8;
    });
  }

  std::size_t table_bytes = sizeof(std::int32_t) * kTierShape.experts;
  std::span<std::byte> states = device_memory(sizeof(float) * kTokens * kTierShape.hidden);
  std::span<std::byte> ids = device_memory(sizeof(std::int32_t) * kTokens * kTierShape.top_k);
  std::span<std::byte> weights = device_memory(ids.size());
  std::span<std::byte> seen = device_memory(states.size() + table_bytes + kCacheFrames * layout.bytes);
  CachePlace place;
  Gpu::Graph graph;
  std::vector<Step> steps;
};

TEST_F(DecodingTest, ReplaysFollowTheDemandWithoutANewCapture) {
  for (int favourite = 5; favourite < 40; favourite += 5) ASSERT_TRUE(eventually_hits(favourite));
  const GpuTierCounters counters = tier->counters();
  EXPECT_GE(counters.cache_uploads, (kLayers + 7) * kCacheFrames);
  EXPECT_GT(counters.cache_hits, 0);
  EXPECT_LT(counters.cache_hits, counters.slots);
}

TEST_F(DecodingTest, AHostThatRunsAheadHarmsNoEarlierStep) {
  for (int favourite = 5; favourite < 60; favourite += 5) {
    // The CPU counts the new demand at once, and the switch that it causes comes behind a replay that has not run.
    Workload prompt(kTierShape, 200, random);
    for (int slot = 0; slot < std::ssize(prompt.expert_ids); ++slot)
      prompt.expert_ids[slot] = (favourite + slot % 4) % kTierShape.experts;
    const Gate gate(gpu);
    gate.hold(stream);
    enqueue_step(favourite - 5);
    layers[1].forward(prompt.batch());
    for (int step = 0; step < 3; ++step) {
      enqueue_step(favourite);
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
    gate.open();
    expect_steps_are_right();
    ASSERT_TRUE(eventually_hits(favourite));
    for (int step = 0; step < 2; ++step) enqueue_step(favourite), expect_steps_are_right();
  }
}

TEST_F(DecodingTest, AFailedUploadLosesNoSlot) {
  if (simulated() == nullptr) GTEST_SKIP() << "only the simulated driver can be made to fail";
  ASSERT_TRUE(eventually_hits(4));
  Workload prompt(kTierShape, 200, random);
  std::ranges::fill(prompt.expert_ids, 12);
  layers[1].forward(prompt.batch());
  {
    const BrokenLink broken;
    ASSERT_TRUE(eventually([&] { return tier->step(stream), tier->counters().failed_uploads > 0; }));
  }
  EXPECT_TRUE(eventually_hits(12));
}

}  // namespace
}  // namespace hostmoe::test
