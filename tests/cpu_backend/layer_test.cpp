// The contract of Backend, Layer and Future.
#include <cfenv>
#include <cmath>
#include <thread>

#include "kernels/scalar.hpp"
#include "tests/support/common.hpp"
#include "tests/support/guarded.hpp"

namespace hostmoe::test {
namespace {

class LayerTest : public testing::Test {
 protected:
  static constexpr Shape kShape{96, 64, 6, 3};
  Random random{5};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Backend backend;
  Layer layer = backend.load(experts, {.kernels = Kernels::builtin});  // the same bits in any company
  Workload work{kShape, 7, random};

  std::vector<float> expected_for(Workload copy) {
    layer.forward(copy.batch());
    EXPECT_LE(copy.error(experts, 1 + copy.tokens / 16), 0.02);
    return copy.output;
  }
};

TEST_F(LayerTest, NoTokensNeedNoArrays) {
  EXPECT_NO_THROW(layer.forward({}));
  Future future = layer.submit({});
  future.wait();
  EXPECT_TRUE(future.ready());
}

TEST_F(LayerTest, ALongBatchEqualsItsTokensOneByOne) {
  for (const int tokens : {65, 1025, 2500}) {
    Workload whole(kShape, tokens, random);
    const std::vector<float> expected = expected_for(whole);
    for (std::size_t token = 0; token < static_cast<std::size_t>(tokens); ++token) {
      layer.forward({1, kShape.top_k, &whole.hidden_states[token * kShape.hidden],
                     &whole.expert_ids[token * kShape.top_k], &whole.router_weights[token * kShape.top_k],
                     &whole.output[token * kShape.hidden]});
    }
    EXPECT_TRUE(same_bits(whole.output, expected)) << tokens;
  }
}

TEST_F(LayerTest, RepeatedExpertsAndAWideTopKAddUp) {
  Workload wide({kShape.hidden, kShape.intermediate, 1024, 1024}, 9, random);
  for (std::int32_t& id : wide.expert_ids) id %= 2;
  layer.forward(wide.batch());
  EXPECT_LE(wide.error(experts, 8), 0.02);
}

TEST_F(LayerTest, UnusedSlotsAddNothingEvenWithNan) {
  for (const int slot : {0, 4, 6, 7, 8}) {
    work.expert_ids[slot] = slot % 2 == 0 ? -1 : kShape.experts;
    work.router_weights[slot] = NAN;
  }
  std::fill_n(&work.hidden_states[std::size_t{2} * kShape.hidden], kShape.hidden, NAN);
  const std::vector<float> output = expected_for(work);
  for (int i = 0; i < kShape.hidden; ++i) ASSERT_EQ(output[2 * kShape.hidden + i], 0.0F);

  std::ranges::fill(work.expert_ids, -1);
  EXPECT_EQ(expected_for(work), std::vector<float>(work.output.size(), 0.0F));
}

TEST_F(LayerTest, NanReachesItsOwnTokenOnly) {
  const std::vector<float> clean = expected_for(work);
  work.hidden_states[kShape.hidden + 3] = NAN;
  layer.forward(work.batch());
  for (std::size_t i = 0; i < clean.size(); ++i) {
    ASSERT_TRUE(i / kShape.hidden == 1 ? std::isnan(work.output[i]) : work.output[i] == clean[i]) << i;
  }
}

TEST_F(LayerTest, AnIdOutOfRangeFailsThatCallAlone) {
  const std::vector<float> expected = expected_for(work);
  std::vector<std::int64_t> ids(work.expert_ids.begin(), work.expert_ids.end());
  Batch batch = work.batch();
  batch.expert_ids = ids.data();
  for (const std::int64_t id : {std::int64_t{-2}, std::int64_t{kShape.experts + 1}, std::int64_t{1} << 32, INT64_MIN}) {
    ids[7] = id;
    EXPECT_TRUE(fails_with([&] { layer.forward(batch); }, {"expert_ids[2][1]", std::to_string(id)}));
    Future future = layer.submit(batch);
    EXPECT_TRUE(fails_with([&] { future.wait(); }, {std::to_string(id)}));
  }
  ids[7] = work.expert_ids[7];
  layer.forward(batch);
  EXPECT_TRUE(same_bits(work.output, expected));
}

TEST_F(LayerTest, SixteenBitArraysEqualTheirFloatValues) {
  for (const DType type : {DType::bf16, DType::f16}) {
    const auto narrow = [type](float value) {
      return type == DType::f16 ? kernels::float_to_f16(value) : kernels::float_to_bf16(value);
    };
    const auto round_into = [&](std::vector<float>& values, const Guarded<std::uint16_t>& bits) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        bits[i] = narrow(values[i]);
        values[i] = type == DType::f16 ? kernels::f16_to_float(bits[i]) : kernels::bf16_to_float(bits[i]);
      }
    };
    const Guarded<std::uint16_t> states(work.hidden_states.size());
    const Guarded<std::uint16_t> weights(work.router_weights.size());
    round_into(work.hidden_states, states);
    round_into(work.router_weights, weights);
    const std::vector<float> expected = expected_for(work);
    // In place, too.
    layer.forward({work.tokens,
                   kShape.top_k,
                   {states.data(), type},
                   work.expert_ids.data(),
                   {weights.data(), type},
                   {states.data(), type}});
    for (std::size_t i = 0; i < expected.size(); ++i) ASSERT_EQ(states[i], narrow(expected[i])) << i;
  }
}

TEST_F(LayerTest, TheCallersRoundingModeChangesNothing) {
  const std::vector<float> expected = expected_for(work);
  std::fesetround(FE_UPWARD);
  Backend inheriting;
  inheriting.load(experts).forward(work.batch());
  const int mode_after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode_after, FE_UPWARD);
  EXPECT_TRUE(same_bits(work.output, expected));
}

TEST_F(LayerTest, NorDoesATasksRoundingMode) {
  const std::vector<float> expected = expected_for(work);
  Backend single({.threads = 1});
  single.queue().enqueue([] { std::fesetround(FE_UPWARD); }).get();
  const Layer loaded = single.load(experts);
  const Future call = loaded.submit(work.batch());
  while (!call.ready()) std::this_thread::yield();
  EXPECT_TRUE(same_bits(work.output, expected));
}

TEST_F(LayerTest, MalformedBatchesAreNamed) {
  const auto refused = [&](auto change, std::string_view fragment) {
    Batch batch = work.batch();
    change(batch);
    EXPECT_TRUE(fails_with([&] { layer.forward(batch); }, {fragment}));
    EXPECT_TRUE(fails_with([&] { (void)layer.submit(batch); }, {fragment}));
  };
  refused([](Batch& batch) { batch.tokens = -1; }, "tokens");
  refused([](Batch& batch) { batch.top_k = 0; }, "top_k");
  refused([](Batch& batch) { batch.output = {}; }, "output is null");
  refused([](Batch& batch) { batch.expert_ids.type = DType::f32; }, "expert_ids must be i32 or i64");
  refused([](Batch& batch) { batch.hidden_states.type = DType::i32; }, "hidden_states must be f32");
  refused([](Batch& batch) { batch.router_weights.data = static_cast<const char*>(batch.router_weights.data) + 1; },
          "router_weights is not aligned");
}

TEST_F(LayerTest, MalformedExpertsAreNamed) {
  const auto refused = [&](auto change, std::initializer_list<std::string_view> fragments) {
    Experts changed = experts;
    change(changed);
    EXPECT_TRUE(fails_with([&] { (void)backend.load(changed); }, fragments));
  };
  refused([](Experts& bad) { bad.count = 0; }, {"expert count"});
  refused([](Experts& bad) { bad.hidden_size = -96; }, {"hidden_size"});
  refused([](Experts& bad) { bad.down.format = Format::q4_k; }, {"down", "256", "64"});
  refused([](Experts& bad) { bad.up.data = bad.up.data.first(bad.up.data.size() - 1); }, {"up", "too few"});
  refused([](Experts& bad) { bad.gate.row_stride = 1; }, {"gate", "row stride"});
  refused([](Experts& bad) { bad.gate.row_stride = SIZE_MAX / 2; }, {"gate", "row stride"});
  refused([](Experts& bad) { bad.gate.row_stride = bad.gate.data.size(); }, {"gate", "too few"});
  refused([](Experts& bad) { bad.gate.expert_stride = 1; }, {"gate", "stride"});
  refused([](Experts& bad) { bad.gate.expert_stride = SIZE_MAX / 2; }, {"gate", "too few"});
}

TEST_F(LayerTest, MalformedOptionsOfExpertsAreNamed) {
  const std::vector<float> five(5);
  const auto refused = [&](Activation activation, const Projection& down, std::string_view cause) {
    Experts changed = experts;
    changed.activation = activation;
    changed.down.scales = down.scales;
    changed.down.bias = down.bias;
    EXPECT_TRUE(fails_with([&] { (void)backend.load(changed); }, {cause}));
  };
  refused({}, {.scales = five}, "down projection: scales has 5 values, not 6");
  refused({}, {.bias = five}, "bias has 5 values, not 576");
  refused({.limit = NAN}, {}, "limit must be 0 or more");
  refused({.alpha = INFINITY}, {}, "alpha");
  refused({ActivationKind::geglu, 7}, {}, "no limit");
  refused({ActivationKind::relu2}, {}, "has no gate");
  refused({static_cast<ActivationKind>(-1)}, {}, "kind");
  refused({ActivationKind::situ, 25, 0}, {}, "above 0");
}

TEST_F(LayerTest, FuturesRunInOrderSoOneMayFeedTheNext) {
  Workload second = work;
  second.hidden_states = expected_for(work);
  const std::vector<float> expected = expected_for(second);
  Batch chained = second.batch();
  chained.hidden_states = work.output.data();
  const Future first = layer.submit(work.batch());
  layer.submit(chained).wait();
  EXPECT_TRUE(first.ready());
  EXPECT_TRUE(same_bits(second.output, expected));
}

TEST_F(LayerTest, CallsAndLoadsMayComeFromManyThreads) {
  const std::vector<float> expected = expected_for(work);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread, own = work]() mutable {
      for (int round = 0; round < 100; ++round) {
        std::ranges::fill(own.output, NAN);
        (round + thread) % 2 == 0 ? layer.forward(own.batch()) : layer.submit(own.batch()).wait();
        ASSERT_TRUE(same_bits(own.output, expected));
      }
    });
  }
  // Each is wider than the last, so the workspace moves under the calls.
  for (int width = 128; width <= 512; width += 64)
    (void)backend.load(random_experts({width, width, 1, 1}, Format::q8_0, random));
}

TEST_F(LayerTest, ALayerWithoutItsBackendSaysSo) {
  backend = Backend();
  EXPECT_TRUE(fails_with([&] { layer.forward(work.batch()); }, {"shut down"}));
  EXPECT_TRUE(fails_with([&] { (void)layer.submit(work.batch()); }, {"shut down"}));
}

TEST_F(LayerTest, OneDnnStartsNoThreads) {
  const Shape shape{512, 512, 2, 2};
  for (const Format format : {Format::f32, Format::bf16, Format::int8}) {
    const Experts wide = random_experts(shape, format, random);
    Workload many(shape, 64, random);
    const std::ptrdiff_t before = thread_count();
    const Layer onednn = backend.load(wide, {.kernels = Kernels::onednn});
    onednn.forward(many.batch());
    onednn.submit(many.batch()).wait();
    EXPECT_LE(thread_count(), before);
    EXPECT_LE(many.error(wide, 16), error_limit(format, backend.info().isa));
  }
}

}  // namespace
}  // namespace hostmoe::test
