// Many graphs, graphs of many streams, and graphs that allocate.
#include <sys/mman.h>

#include <deque>

#include "bench/cuda/prefill_graphs.hpp"
#include "kernels/scalar.hpp"
#include "tests/cpu_backend/cuda/fixture.hpp"
#include "tests/support/routed_layers.hpp"

namespace hostmoe::test {
namespace {

class GraphsTest : public StreamFixture {
 protected:
  // Each call has a stream of its own, and they all run at once.
  Gpu::Graph capture_side_by_side(std::deque<DeviceCall>& calls, std::span<const Stream> streams) {
    return gpu.capture(stream, [&] {
      for (const Stream side : streams) gpu.follow(side, stream);
      for (std::size_t i = 0; i < calls.size(); ++i) enqueue(calls[i], streams[i]);
      for (const Stream side : streams) gpu.follow(stream, side);
    });
  }

  void expect_replay_works(const Gpu::Graph& graph, std::deque<DeviceCall>& calls) {
    for (DeviceCall& each : calls) {
      each.work.reroute(random);
      each.upload(stream);
    }
    gpu.launch(graph, stream);
    for (DeviceCall& each : calls) ASSERT_TRUE(same_bits(each.download(stream), blocking(each.work)));
  }
};

// The gate stands for the GPU's work between the two layers.
TEST_P(GraphsTest, AReplayedGraphHasItsNextLayerGuessedAndReadAhead) {
  restart(always_looking_ahead());
  const std::vector<float> router = identity_router(kShape);
  const Layer next = backend->load(with_router(experts, router), {.kernels = Kernels::builtin});
  DeviceCall one(gpu, 1, random);
  const std::span<std::uint32_t> gate = gpu.allocate_pinned<std::uint32_t>(1);
  const Gpu::Graph graph = gpu.capture(stream, [&] {
    enqueue(one, stream);
    gpu.hold(stream, gate.data());
    next.enqueue(one.batch, stream);
    next.join(stream);
  });
  for (int replay = 0; replay < 4; ++replay) {
    one.work.reroute(random);
    make_states_pick_ids(one.work);
    one.upload(stream);
    std::atomic_ref(gate[0]).store(0);
    const std::uint64_t before = backend->counters().look_ahead_bytes;
    gpu.launch(graph, stream);
    EXPECT_TRUE(replay == 0 || eventually([&] { return backend->counters().look_ahead_bytes > before; }));
    std::atomic_ref(gate[0]).store(1);
    one.work.output = one.download(stream);
    EXPECT_LT(one.work.error(experts), 0.02);
    EXPECT_EQ(next.counters().look_ahead_hits, replay * kShape.top_k);
  }
}

// Ascending sizes are the worse order, since no area fits the sizes that follow.
TEST_P(GraphsTest, ALargeModelCapturedLayerByLayerPinsLittle) {
  using bench::PrefillGraphs;
  restart({.graphs_share_staging = true});
  const std::size_t before = simulated() != nullptr ? simulated()->pinned_bytes() : 0;
  PrefillGraphs model(gpu, *backend);
  const std::vector<int> sizes = PrefillGraphs::sizes();
  for (const int tokens : sizes) model.capture_each_layer(tokens);
  const Gpu::Graph decode = model.capture_decode();
  ASSERT_EQ(model.prefill.size(), 58U * 58);
  if (simulated() != nullptr) {
    RecordProperty("pinned_bytes", std::to_string(simulated()->pinned_bytes() - before));
    EXPECT_LE(simulated()->pinned_bytes() - before, 1'000'000'000U);
  }

  Workload work(PrefillGraphs::kShape, sizes[0], random);
  std::vector<std::uint16_t> states(work.hidden_states.size());
  std::ranges::transform(work.hidden_states, states.begin(), [](float value) { return kernels::float_to_bf16(value); });
  const Batch on_device = model.batch(work.tokens);
  model.upload(on_device.hidden_states.data, states);
  model.upload(on_device.expert_ids.data, work.expert_ids);
  model.upload(on_device.router_weights.data, work.router_weights);
  const auto expect_output_of = [&](const Gpu::Graph& graph, const Layer& last, int tokens) {
    std::vector<std::uint16_t> actual(std::size_t{1} * tokens * work.shape.hidden);
    std::vector<std::uint16_t> expected = actual;
    gpu.launch(graph, model.stream);
    gpu.copy(model.stream, actual.data(), on_device.output.data, actual.size() * sizeof(actual[0]));
    gpu.synchronize(model.stream);
    last.forward({tokens,
                  1,
                  {states.data(), DType::bf16},
                  work.expert_ids.data(),
                  work.router_weights.data(),
                  {expected.data(), DType::bf16}});
    EXPECT_EQ(actual, expected);
  };
  for (const int index : {0, 30, 1}) expect_output_of(model.prefill[index], model.layers[index], work.tokens);
  expect_output_of(decode, model.layers.back(), 1);
}

// The other graphs' staging memory is made unreadable, so a look at any of their flags would crash.
TEST_P(GraphsTest, TheWatcherLeavesIdleGraphsAlone) {
  if (simulated() == nullptr) GTEST_SKIP() << "this is a real driver";
  std::vector<Gpu::Graph> idle;
  std::vector<std::span<std::byte>> areas;
  const std::size_t before = simulated()->allocations();
  call.upload(stream);
  for (int index = 0; index < 50; ++index) {
    gpu.launch(idle.emplace_back(gpu.capture(stream, [&] { enqueue(call, stream); })), stream);
    areas.push_back(simulated()->newest_pinned());
  }
  ASSERT_EQ(simulated()->allocations(), before + areas.size());  // Without the option, graphs share nothing.
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  expect_eager_call_works(call);

  const auto protect = [&](int access) {
    for (const std::span<std::byte> area : areas) ASSERT_EQ(mprotect(area.data(), area.size(), access), 0);
  };
  protect(PROT_NONE);
  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  expect_eager_call_works(call);
  protect(PROT_READ | PROT_WRITE);
}

TEST_P(GraphsTest, GraphsThatShareKeepTheirOwnStreamsApart) {
  restart({.graphs_share_staging = true});
  const std::array streams = {gpu.new_stream(), gpu.new_stream(), gpu.new_stream()};
  std::array<std::deque<DeviceCall>, 2> calls;
  for (auto& group : calls) {
    for (std::size_t i = 0; i < streams.size(); ++i) group.emplace_back(gpu, 8, random);
  }
  Gpu::Graph first = capture_side_by_side(calls[0], streams);
  const std::size_t before = simulated() != nullptr ? simulated()->allocations() : 0;
  const Gpu::Graph second = capture_side_by_side(calls[1], streams);
  if (simulated() != nullptr) {
    EXPECT_EQ(simulated()->allocations(), before);
  }
  for (int round = 0; round < 20; ++round) {
    expect_replay_works(first, calls[0]);
    expect_replay_works(second, calls[1]);
  }

  // Eager calls are no part of the promise, and one graph's end must not give them what the other still uses.
  first.reset();
  for (int round = 0; round < 20; ++round) {
    call.upload(streams[0]);
    for (int repeat = 0; repeat < 5; ++repeat) enqueue(call, streams[0]);
    expect_replay_works(second, calls[1]);
    ASSERT_TRUE(same_bits(call.download(streams[0]), blocking(call.work)));
  }
}

// The first graph stands still after it has staged its inputs, which is when the second would overwrite them.
TEST_P(GraphsTest, GraphsThatShareAndRunAtOnceFail) {
  restart({.graphs_share_staging = true});
  DeviceCall other(gpu, call.work.tokens, random);
  const Stream other_stream = gpu.new_stream();
  const Gate gate(gpu);
  const Gpu::Graph held = gpu.capture(stream, [&] {
    layer->enqueue(call.batch, stream);
    gate.hold(stream);
    layer->join(stream);
  });
  const Gpu::Graph intruder = gpu.capture(other_stream, [&] { enqueue(other, other_stream); });
  other.upload(other_stream);
  gpu.launch(intruder, other_stream);  // A graph's first launch may wait for the device.
  gpu.synchronize(other_stream);
  call.upload(stream);
  gpu.launch(held, stream);
  ASSERT_TRUE(eventually([&] { return layer->counters().calls == 2; }));
  other.upload(other_stream);
  gpu.launch(intruder, other_stream);
  EXPECT_TRUE(all_nan(other.download(other_stream)));
  gate.open();
  EXPECT_TRUE(all_nan(call.download(stream)));
  EXPECT_TRUE(fails_with([&] { backend->check_streams(); }, {"two graphs ran at once"}));

  gpu.launch(held, stream);
  EXPECT_TRUE(all_nan(call.download(stream)));
  EXPECT_TRUE(fails_with([&] { backend->check_streams(); }, {"two graphs ran at once"}));
  const Gpu::Graph fresh = gpu.capture(stream, [&] { enqueue(call, stream); });
  call.upload(stream);
  gpu.launch(fresh, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  expect_eager_call_works(call);
}

TEST_P(GraphsTest, GraphsThatShareMayFollowEachOtherWithoutAPause) {
  restart({.staging_tokens = 3, .graphs_share_staging = true});
  DeviceCall other(gpu, call.work.tokens, random);
  const std::array graphs = {gpu.capture(stream, [&] { enqueue(call, stream); }),
                             gpu.capture(stream, [&] { enqueue(other, stream); })};
  call.upload(stream);
  other.upload(stream);
  for (int replay = 0; replay < 200; ++replay) gpu.launch(graphs.at(replay % 2), stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  EXPECT_TRUE(same_bits(other.download(stream), blocking(other.work)));
}

// SGLang can keep one instance for many captures that differ only in their nodes' parameters.
TEST_P(GraphsTest, AnInstanceThatIsUpdatedComputesTheNewCapture) {
  for (const bool shares : {false, true}) {
    restart({.graphs_share_staging = shares});
    const Layer twin = backend->load(random_experts(kShape, Format::q8_0, random), {.kernels = Kernels::builtin});
    DeviceCall other(gpu, 5, random);
    const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
    call.upload(stream);
    for (int swap = 0; swap < 6; ++swap) {
      const Layer& computing = swap % 2 == 0 ? twin : *layer;
      DeviceCall& which = swap % 2 == 0 ? other : call;
      gpu.launch(graph, stream);
      ASSERT_TRUE(gpu.update(graph, stream, [&] {
        computing.enqueue(which.batch, stream);
        computing.join(stream);
      }));
      expect_eager_call_works(call);  // This frees what belonged to graphs that the driver has released.
      which.upload(stream);
      gpu.launch(graph, stream);
      const std::vector<float> output = which.download(stream);
      computing.forward(which.work.batch());
      ASSERT_TRUE(same_bits(output, which.work.output)) << "swap " << swap;
    }
  }
}

TEST_P(GraphsTest, AGraphOfManyStreamsIsAnnouncedOnce) {
  std::vector<Stream> streams;
  std::deque<DeviceCall> calls;
  for (int index = 0; index < 8; ++index) {
    streams.push_back(gpu.new_stream());
    calls.emplace_back(gpu, 1 + index, random);
  }
  const Gpu::Graph graph = capture_side_by_side(calls, streams);
  for (int round = 0; round < 10; ++round) expect_replay_works(graph, calls);
  if (simulated() == nullptr) return;
  const int before = simulated()->host_functions_run();
  expect_replay_works(graph, calls);
  EXPECT_EQ(simulated()->host_functions_run() - before, GetParam() == Handoff::host_functions ? 2 * 8 : 1);
}

TEST_P(GraphsTest, ArraysMayBeAllocatedInsideTheCapture) {
  const std::size_t bytes = sizeof(float) * call.work.output.size();
  const Gpu::Graph graph = gpu.capture(stream, [&] {
    auto* both = static_cast<std::byte*>(gpu.allocate_on(stream, 2 * bytes));
    gpu.copy(stream, both, call.batch.hidden_states.data, bytes);
    Batch batch = call.batch;
    batch.hidden_states.data = both;
    batch.output.data = call.work.output.data();
    EXPECT_TRUE(fails_with([&] { layer->enqueue(batch, stream); }, {"output", "pinned"}));
    batch.output.data = both + bytes;
    layer->enqueue(batch, stream);
    layer->join(stream);
    gpu.copy(stream, call.batch.output.data, batch.output.data, bytes);
    gpu.free_on(stream, both);
  });
  for (int replay = 0; replay < 3; ++replay) {
    call.work = Workload(kShape, call.work.tokens, random);
    call.upload(stream);
    gpu.launch(graph, stream);
    EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  }
}

INSTANTIATE_TEST_SUITE_P(, GraphsTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
