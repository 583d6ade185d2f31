// Reading experts ahead, through the public classes. The bytes that were read tell which experts were expected.
#include <sys/wait.h>

#include <cmath>
#include <limits>

#include "bench/layer/disk.hpp"
#include "tests/support/eventually.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/routed_layers.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

class LookAhead : public testing::Test {
 protected:
  static constexpr Shape kLayer{256, 128, 20, 3};
  static constexpr std::size_t kExpertBytes = std::size_t{3} * 256 * 128 * 34 / 32;

  // The workers must come to rest after reading exactly so many experts.
  void expect_read(std::size_t count) {
    read += count * kExpertBytes;
    EXPECT_TRUE(eventually([&] { return backend.counters().look_ahead_bytes >= read; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_EQ(backend.counters().look_ahead_bytes, read);
  }

  // A submitted call takes no worker's place, so all go on reading.
  static void call(const Layer& layer, const Batch& batch) {
    for (const Future future = layer.submit(batch); !future.ready();) std::this_thread::yield();
  }

  // Afterwards the backend knows that the second follows the first.
  std::pair<Layer, Layer> load_pair(const Experts& second, const LayerOptions& options = {}) {
    std::pair layers(backend.load(experts), backend.load(second, options));
    Workload idle(kLayer, 1, random);
    std::ranges::fill(idle.expert_ids, 0);
    call(layers.first, idle.batch());
    call(layers.second, idle.batch());
    return layers;
  }

  Random random{1};
  Experts experts = random_experts(kLayer, Format::q8_0, random);
  std::vector<float> router = identity_router(kLayer);
  Workload work{kLayer, 1, random};
  Backend backend{always_looking_ahead()};
  std::size_t read = 0;
};

TEST_F(LookAhead, ExpectedExpertsAreReadOnceInEveryLayout) {
  for (const Layout layout : {Layout::packed, Layout::in_place}) {
    const Layer layer = backend.load(experts, {.layout = layout, .left_out = {5}});
    work.expert_ids = {1, 2, 3};
    call(layer, work.batch());
    layer.expect(std::array{3, -1, 5, 1, 3, kLayer.experts});
    expect_read(2);
    work.expert_ids = {3, 4, 6};
    call(layer, work.batch());
    call(layer, work.batch());
    const Counters counters = layer.counters();
    EXPECT_EQ(std::tie(counters.look_ahead_calls, counters.look_ahead_guesses, counters.look_ahead_hits),
              std::tuple(1, 2, 1));
    EXPECT_TRUE(fails_with([&] { layer.expect(std::array{21}); }, {"no expert 21"}));
  }
  EXPECT_EQ(backend.counters().look_ahead_calls, 2);
}

TEST_F(LookAhead, AnExpertInPlaceThatMayBeOnDiskIsNotRead) {
  const Layer layer = backend.load(experts, {.layout = Layout::in_place});
  work.expert_ids = {1, 2, 3};
  call(layer, work.batch());
  layer.expect(std::array{7, 2});
  expect_read(1);
}

TEST_F(LookAhead, AnExpertOnItsWayFromTheDiskIsNotRead) {
  const TemporaryFile file("cold.gguf");
  GgufBuilder builder;
  builder.add_layer(0, experts);
  builder.write(file.path());
  const Layer layer = backend.load(Checkpoint::open(file.path()).experts(0), {.layout = Layout::in_place});
  work.expert_ids = {1, 2, 3};
  call(layer, work.batch());
  bench::drop_from_page_cache(std::array{file.path()});
  const double before = bench::bytes_read_from_storage();
  layer.fetch(std::array{15});
  if (bench::bytes_read_from_storage() == before) GTEST_SKIP() << "the temporary folder is not on a disk";
  layer.expect(std::array{15, 2});
  expect_read(1);
}

TEST_F(LookAhead, AnExpectationOutlastsOneCallOfAnotherLayer) {
  const auto [first, second] = load_pair(experts);
  for (const int calls_between : {1, 2}) {
    second.expect(work.expert_ids);
    for (int i = 0; i < calls_between; ++i) call(first, work.batch());
    call(second, work.batch());
    EXPECT_EQ(second.counters().look_ahead_hits, 3);
  }
}

TEST_F(LookAhead, TheNeighbourOfAReplacedWorkerReadsForBoth) {
  const Layer layer = backend.load(experts);
  layer.forward(work.batch());
  layer.expect(work.expert_ids);
  expect_read(3);
}

TEST_F(LookAhead, ReadingStopsWithinTheCaches) {
  backend = Backend(always_looking_ahead({.topology = "l3:1(size=327680) l2:2(size=40960) core:1 pu:1"}));
  const Layer layer = backend.load(experts);
  layer.expect(std::array{0, 1, 2, 3, 4, 5});
  read = (327680 + 2 * 40960) * 6 / 10;
  expect_read(0);
}

TEST_F(LookAhead, WorkersThatMayNotSpinReadNothingAndSleepersAreNotWoken) {
  for (const bool shares_cores : {false, true}) {
    backend = Backend({.threads = 2, .look_ahead = true});
    backend.share_cores(shares_cores);
    const auto [first, second] = load_pair(with_router(experts, router));
    if (shares_cores) call(first, work.batch());
    expect_workers_to_fall_silent();  // A worker that the last call has woken counts that only when it runs.
    const std::uint64_t wake_ups = backend.counters().wake_ups;
    second.expect(work.expert_ids);
    expect_workers_to_fall_silent();
    EXPECT_EQ(backend.counters().wake_ups, wake_ups);
    EXPECT_EQ(backend.counters().look_ahead_bytes, 0);
  }
}

TEST_F(LookAhead, TheSettingTurnsItOff) {
  const Variable off("HOSTMOE_LOOK_AHEAD", "off");
  for (const std::optional<bool> option : {std::optional<bool>(), std::optional(true)}) {
    backend = Backend({.threads = 2, .spin_budget = std::chrono::seconds(1), .look_ahead = option});
    const Layer layer = backend.load(experts);
    layer.expect(work.expert_ids);
    call(layer, work.batch());
    EXPECT_EQ(layer.counters().look_ahead_calls, option ? 1 : 0);
  }
}

TEST_F(LookAhead, GuessesThatAreAlwaysWrongAreSoonNotRead) {
  backend = Backend({.threads = 2, .spin_budget = std::chrono::seconds(1)});
  const Layer layer = backend.load(experts);
  work.expert_ids = {1, 2, 3};
  const auto calls_read_ahead = [&](int expert) {
    const std::uint64_t before = layer.counters().look_ahead_calls;
    for (int i = 0; i < 40; ++i) {
      layer.expect(std::array{expert});
      layer.forward(work.batch());
    }
    return layer.counters().look_ahead_calls - before;
  };
  EXPECT_EQ(calls_read_ahead(9), 11);
  EXPECT_EQ(calls_read_ahead(1), 37);
}

TEST_F(LookAhead, TheBackendGuessesTheFollowingLayerForAllTokens) {
  const auto [first, second] = load_pair(with_router(experts, router));
  std::uint64_t used = 0;
  for (const int tokens : {1, 1, 4, 8}) {
    Workload drafted(kLayer, tokens, random);
    make_states_pick_ids(drafted);
    call(first, drafted.batch());
    expect_read(drafted.active_experts());
    call(second, drafted.batch());
    EXPECT_EQ(second.counters().look_ahead_hits, used += drafted.active_experts());
  }
  Workload prompt(kLayer, 9, random);
  call(first, prompt.batch());
  expect_read(0);
}

TEST_F(LookAhead, TheGuessSeesStatesThatTheOutputOverwritesAndThoseOfAnEmptyCall) {
  const auto [first, second] = load_pair(with_router(experts, router));
  for (const bool is_empty : {false, true}) {
    work.reroute(random);
    make_states_pick_ids(work);
    Workload earlier = work;
    if (is_empty) std::ranges::fill(earlier.expert_ids, -1);
    Batch batch = earlier.batch();
    batch.output = earlier.hidden_states.data();
    call(first, batch);
    expect_read(3);
    call(second, work.batch());
  }
  EXPECT_EQ(second.counters().look_ahead_hits, 6);
}

TEST_F(LookAhead, TheGuessFollowsBiasesAndTheExpertMap) {
  std::vector<float> bias(kLayer.experts);
  std::vector<float> score_bias(kLayer.experts);
  bias[7] = 20;
  score_bias[7] = 0.5;
  score_bias[9] = 2;
  Experts routed = with_router(experts, router);
  routed.router.weights.bias = bias;
  routed.router.score_bias = score_bias;
  const auto [first, second] = load_pair(routed, {.expert_map = {9, 8, 7, 6, 5}});
  std::fill_n(work.hidden_states.begin(), kLayer.experts, -8.0F);
  work.hidden_states[12] = 8;  // This third pick is none of the layer's.
  work.hidden_states[5] = 0;
  call(first, work.batch());
  expect_read(2);
  work.expert_ids = {0, 2, 4};
  call(second, work.batch());
  EXPECT_EQ(second.counters().look_ahead_hits, 2);
}

TEST_F(LookAhead, TheGuessLeavesOutExpertsThatAreSkippedOrNeverCome) {
  const auto layers = load_pair(with_router(experts, router));
  const Layer& first = layers.first;
  const Layer& second = layers.second;
  work.expert_ids = {1, 2, 3};
  make_states_pick_ids(work);
  const auto expect_rounds = [&](const Batch& batch, std::initializer_list<int> counts) {
    for (const int count : counts) {
      call(first, work.batch());
      expect_read(count);
      call(second, batch);
    }
  };
  std::vector<std::uint8_t> mask(kLayer.experts);
  mask[2] = 1;
  Batch masked = work.batch();
  masked.skipped_experts = mask.data();
  expect_rounds(masked, {3, 2});
  expect_rounds(work.batch(), {2, 3});

  Workload on_gpu = work;
  on_gpu.expert_ids[0] = -1;
  expect_rounds(on_gpu.batch(), {3, 3, 3, 2});
  expect_rounds(work.batch(), {2, 3});
}

// The second layer's input is the first's, less a constant and plus a multiple of its output.
TEST_F(LookAhead, TheGuessLearnsHowTheInputChangesAndSurvivesNan) {
  experts = with_router(experts, router);
  const auto layers = load_pair(experts);
  const Layer& first = layers.first;
  const Layer& second = layers.second;
  const auto call_and_await_reading = [&](const Layer& layer, Workload& token) {
    call(layer, token.batch());
    read += 3 * kExpertBytes;
    EXPECT_TRUE(eventually([&] { return backend.counters().look_ahead_bytes >= read; }));
  };
  const auto hits_in = [&](int rounds) {
    const std::uint64_t before = second.counters().look_ahead_hits;
    for (int round = 0; round < rounds; ++round) {
      Workload token(kLayer, 1, random);
      if (round == 5) token.hidden_states[0] = std::numeric_limits<float>::quiet_NaN();
      call_and_await_reading(first, token);
      std::vector<std::pair<float, int>> scores;
      for (int i = 0; i < kLayer.hidden; ++i) {
        token.hidden_states[i] += 6 * token.output[i] - static_cast<float>(i % 3 * 2);
        if (i < kLayer.experts) scores.emplace_back(round == 5 ? 0 : -token.hidden_states[i], i);
      }
      std::ranges::sort(scores);
      for (int slot = 0; slot < 3; ++slot) token.expert_ids[slot] = scores[slot].second;
      call_and_await_reading(second, token);
    }
    return static_cast<double>(second.counters().look_ahead_hits - before) / (3 * rounds);
  };
  (void)hits_in(120);
  EXPECT_GT(hits_in(60), 0.9);
}

TEST_F(LookAhead, BadRoutersAreNamed) {
  const auto load = [&](auto spoil) {
    return [this, spoil] {
      Experts routed = with_router(experts, router);
      spoil(routed.router);
      (void)backend.load(routed);
    };
  };
  EXPECT_TRUE(fails_with(load([](Router& bad) { bad.count = 19; }), {"router's count"}));
  EXPECT_TRUE(fails_with(load([](Router& bad) { bad.count = 0; }), {"router's count"}));
  EXPECT_TRUE(fails_with(load([](Router& bad) { bad.count = 21; }), {"router projection", "too few"}));
  EXPECT_TRUE(fails_with(load([](Router& bad) { bad.weights.format = Format::iq2_xs; }), {"cannot be in iq2_xs"}));
  EXPECT_TRUE(fails_with(load([&](Router& bad) { bad.score_bias = router; }), {"score_bias"}));
}

TEST_F(LookAhead, ACheckpointGivesItsRouterAndPassesOverOneThatDoesNotFit) {
  const TemporaryFile file("routed.gguf");
  const std::vector<float> score_bias(kLayer.experts, 0.25F);
  GgufBuilder builder;
  for (const int layer : {0, 1, 10}) builder.add_layer(layer, experts);
  builder.tensors["blk.0.ffn_gate_inp.weight"] = {{128, 20}, 0, std::as_bytes(std::span(router))};
  builder.tensors["blk.1.ffn_gate_inp.weight"] = {{256, 20}, 0, std::as_bytes(std::span(router))};
  builder.tensors["blk.1.exp_probs_b.bias"] = {{20}, 0, std::as_bytes(std::span(score_bias))};
  builder.write(file.path());
  const Checkpoint checkpoint = Checkpoint::open(file.path());
  EXPECT_EQ(checkpoint.experts(0).router.count, 0);
  EXPECT_EQ(checkpoint.experts(10).router.count, 0);
  const Experts stored = checkpoint.experts(1);
  EXPECT_TRUE(std::ranges::equal(stored.router.score_bias, score_bias));

  const auto [first, second] = load_pair(stored);
  make_states_pick_ids(work);
  call(first, work.batch());
  expect_read(3);
  call(second, work.batch());
  EXPECT_EQ(second.counters().look_ahead_hits, 3);
}

// These two find faults under ThreadSanitizer, and otherwise only if a worker meets an unmapped page.
TEST_F(LookAhead, ExpertsAreDroppedAndLayersDestroyedWhileWorkersRead) {
  const Experts routed = with_router(experts, router);
  const Layer first = backend.load(routed);
  const std::vector<int> all{19, 18, 17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  std::atomic<bool> is_over = false;
  std::jthread other_caller([&, own = work]() mutable {
    while (!is_over) {
      call(first, own.batch());
      first.expect(all);
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    }
  });
  for (int round = 0; round < 40; ++round) {
    const auto copy = std::make_shared<Experts>(random_experts(kLayer, Format::q8_0, random));
    Layer layer =
        backend.load(with_router(*copy, router), {.layout = round % 2 == 0 ? Layout::packed : Layout::in_place});
    for (int step = 0; step < 3; ++step) {
      call(first, work.batch());
      call(layer, work.batch());
    }
    layer.expect(all);
    layer.drop_experts(std::span(all).last(round % 20));
    layer.expect(all);
    layer.load_experts(*copy, all);
    layer.expect(all);
    std::this_thread::sleep_for(std::chrono::microseconds(round * 5));
  }
  is_over = true;
  other_caller.join();
  EXPECT_GT(backend.counters().look_ahead_bytes, 0);
}

TEST_F(LookAhead, AFileThatShrinksWhileItIsReadAheadFailsTheCall) {
  const TemporaryFile file("shrinking.gguf");
  GgufBuilder builder;
  builder.add_layer(0, experts);
  builder.write(file.path());
  const Layer layer = backend.load(Checkpoint::open(file.path()).experts(0), {.layout = Layout::in_place});
  call(layer, work.batch());
  layer.expect(work.expert_ids);
  resize_file(file.path(), 4096);
  expect_read(3);
  layer.expect(work.expert_ids);
  expect_read(3);
  EXPECT_TRUE(fails_with([&] { layer.forward(work.batch()); }, {"shrinking.gguf"}));
}

TEST_F(LookAhead, AChildOfForkDestroysALayerThatIsBeingRead) {
  for (int round = 0; round < 10; ++round) {
    std::optional<Layer> layer = backend.load(experts);
    layer->expect(std::array{0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
    const pid_t child = fork();
    if (child == 0) {
      layer.reset();
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace hostmoe::test
