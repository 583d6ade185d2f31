// Calls on streams and in graphs that succeed.
#include <deque>
#include <latch>
#include <thread>

#include "kernels/scalar.hpp"
#include "tests/cpu_backend/cuda/fixture.hpp"
#include "tests/support/c_api.hpp"
#include "tests/support/endless_call.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;
class StreamTest : public StreamFixture {};

TEST_P(StreamTest, AnySizeEqualsTheBlockingCall) {
  for (const int tokens : {1, 3, kStagingTokens, kStagingTokens + 1, 3 * kStagingTokens + 7}) {
    DeviceCall sized(gpu, tokens, random);
    expect_eager_call_works(sized);
  }
  layer->enqueue({}, stream);
  layer->join(stream);
  expect_eager_call_works(call);
}

TEST_P(StreamTest, CallsOvertakeABackgroundCall) {
  EndlessCall endless(*backend, random);
  Future future = endless.submit(true);
  for (const int tokens : {1, 8, 2 * kStagingTokens + 1}) {
    DeviceCall sized(gpu, tokens, random);
    for (int round = 0; round < 5; ++round) expect_eager_call_works(sized);
  }
  EXPECT_FALSE(future.ready());
  future.cancel();
  EXPECT_THROW(future.wait(), Error);
}

TEST_P(StreamTest, CallsReturnAtOnceAndInputsMayBeOverwritten) {
  for (const int tokens : {8, 2 * kStagingTokens + 1}) {
    DeviceCall sized(gpu, tokens, random);
    expect_eager_call_works(sized);  // the first call of a size allocates, which may wait for the device
    const Gate gate(gpu);
    sized.upload(stream);
    gate.hold(stream);
    layer->enqueue(sized.batch, stream);
    for (const Input input : {sized.batch.hidden_states, sized.batch.expert_ids, sized.batch.router_weights}) {
      gpu.copy(stream, const_cast<void*>(input.data), sized.batch.output.data, sizeof(float) * tokens * kShape.top_k);
    }
    layer->join(stream);
    gate.open();
    EXPECT_TRUE(same_bits(sized.download(stream), blocking(sized.work)));
  }
}

// The odd offset takes the copy kernel's narrow path.
TEST_P(StreamTest, PinnedAndUnalignedSixteenBitArraysWork) {
  const Workload& work = call.work;
  const auto states = gpu.allocate_pinned<std::uint16_t>(work.hidden_states.size() + 1).subspan(1);
  const auto output = gpu.allocate_pinned<std::uint16_t>(states.size() + 1).subspan(1);
  const auto ids = gpu.allocate_pinned<std::int64_t>(work.expert_ids.size());
  const auto weights = gpu.allocate_pinned<float>(work.router_weights.size());
  std::ranges::transform(work.hidden_states, states.begin(), [](float value) { return kernels::float_to_bf16(value); });
  std::ranges::copy(work.expert_ids, ids.begin());
  std::ranges::copy(work.router_weights, weights.begin());
  Batch batch{work.tokens, kShape.top_k,   {states.data(), DType::bf16},
              ids.data(),  weights.data(), {output.data(), DType::f16}};
  layer->enqueue(batch, stream);
  layer->join(stream);
  gpu.synchronize(stream);
  std::vector<std::uint16_t> expected(output.size());
  batch.output.data = expected.data();
  layer->forward(batch);
  EXPECT_TRUE(std::ranges::equal(output, expected));
}

// The copy kernel's threads each take several elements only beyond 256 KB, or 16 KB on its narrow path.
TEST_P(StreamTest, LargeArraysAreCopiedWholeAndNoFurther) {
  restart({});
  DeviceCall large(gpu, 701, random);
  const std::vector<float> expected = blocking(large.work);
  constexpr std::size_t kMargin = 8;
  const auto memory = gpu.allocate_pinned<float>(expected.size() + 2 * kMargin);
  large.upload(stream);
  for (const std::size_t offset : {4, 5}) {
    std::ranges::fill(memory, 7.0F);
    std::vector<float> wanted(memory.begin(), memory.end());
    std::ranges::copy(expected, wanted.begin() + offset);
    large.batch.output.data = &memory[offset];
    enqueue(large, stream);
    gpu.synchronize(stream);
    EXPECT_TRUE(same_bits(std::vector(memory.begin(), memory.end()), wanted)) << offset;
  }
}

TEST_P(StreamTest, EachReplayReadsTheMaskAnew) {
  const auto mask = gpu.allocate_pinned<std::uint8_t>(kShape.experts + 1).subspan(1);
  call.batch.skipped_experts = mask.data();
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  for (int skipped = 0; skipped < kShape.experts; ++skipped) {
    for (int expert = 0; expert < kShape.experts; ++expert) mask[expert] = expert == skipped ? 1 : 0;
    Workload without = call.work;
    std::ranges::replace(without.expert_ids, skipped, -1);
    call.upload(stream);
    gpu.launch(graph, stream);
    EXPECT_TRUE(same_bits(call.download(stream), blocking(without))) << skipped;
  }
}

TEST_P(StreamTest, ALayerInPlaceWaitsForItsDeferredExperts) {
  std::thread::id releaser;
  Experts owned = experts;
  owned.owner = std::shared_ptr<void>(nullptr, [&](void*) { releaser = std::this_thread::get_id(); });
  std::optional<Layer> in_place = backend->load(std::exchange(owned, {}), {.layout = Layout::in_place});
  const auto mask = gpu.allocate_pinned<std::uint8_t>(kShape.experts);
  std::ranges::fill(mask, 0);
  mask[2] = 1;
  Workload without = call.work;
  std::ranges::replace(without.expert_ids, 2, -1);
  call.batch.skipped_experts = mask.data();
  call.upload(stream);
  in_place->enqueue(call.batch, stream, {.deferred_experts = kShape.top_k});
  in_place->join(stream);
  gpu.synchronize(stream);
  in_place.reset();
  EXPECT_EQ(releaser, std::this_thread::get_id());

  std::ranges::fill(mask, 1);  // so that the next output is the deferred sum alone
  enqueue(call, stream);
  EXPECT_EQ(call.download(stream), blocking(without));
}

TEST_P(StreamTest, DeferredExpertsCountAsOneHit) {
  call.upload(stream);
  for (const int deferred : {1, 0}) {
    layer->enqueue(call.batch, stream, {.deferred_experts = deferred});
    layer->join(stream);
  }
  gpu.synchronize(stream);
  for (int expert = 0; expert < kShape.experts; ++expert) {
    EXPECT_EQ(layer->expert_hits()[expert], 2U * std::ranges::count(call.work.expert_ids, expert));
  }
}

TEST_P(StreamTest, TenThousandReplaysEqualTheBlockingCall) {
  const Layer second = backend->load(random_experts(kShape, Format::mxfp4, random));
  DeviceCall token(gpu, 1, random);
  Batch in_place = token.batch;
  in_place.hidden_states.data = token.batch.output.data;
  const Gpu::Graph graph = gpu.capture(stream, [&] {
    enqueue(token, stream);
    second.enqueue(in_place, stream);
    second.join(stream);
  });
  for (int replay = 0; replay < 10000; ++replay) {
    token.work = Workload(kShape, 1, random);
    token.upload(stream);
    gpu.launch(graph, stream);
    const std::vector<float> output = token.download(stream);
    token.work.hidden_states = blocking(token.work);
    second.forward(token.work.batch());
    ASSERT_TRUE(same_bits(output, token.work.output)) << replay;
  }
}

TEST_P(StreamTest, AGraphSurvivesOtherSizesAndRunsBesideItsOwnStream) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  const Stream other = gpu.new_stream();
  for (const int tokens : {3, 8, 100}) {
    DeviceCall eager(gpu, tokens, random);
    const Gpu::Graph brief = gpu.capture(stream, [&] { enqueue(eager, stream); });
    call.work.reroute(random);
    call.upload(other);
    eager.upload(stream);
    for (int round = 0; round < 100; ++round) {
      gpu.launch(graph, other);
      round % 2 == 0 ? enqueue(eager, stream) : gpu.launch(brief, stream);
    }
    EXPECT_TRUE(same_bits(call.download(other), blocking(call.work)));
    EXPECT_TRUE(same_bits(eager.download(stream), blocking(eager.work)));
  }
}

TEST_P(StreamTest, LayersStreamsAndDevicesCanAllBeInFlight) {
  const Layer twin = backend->load(experts);
  std::deque<Gpu> gpus;
  std::vector<std::jthread> threads;
  for (int index = 0; index < 4; ++index) {
    threads.emplace_back([&, index, &own = gpus.emplace_back(index % Gpu::count())] {
      Random seeded(index);
      const Stream own_stream = own.new_stream();
      DeviceCall first(own, 2 + index, seeded);
      DeviceCall second(own, 5, seeded);
      for (int round = 0; round < 50; ++round) {
        first.work.reroute(seeded);
        first.upload(own_stream);
        second.upload(own_stream);
        layer->enqueue(first.batch, own_stream);
        twin.enqueue(second.batch, own_stream);
        twin.join(own_stream);
        layer->join(own_stream);
        ASSERT_TRUE(same_bits(first.download(own_stream), blocking(first.work)));
        ASSERT_TRUE(same_bits(second.download(own_stream), blocking(second.work)));
      }
    });
  }
  threads.clear();
  backend.reset();  // before the contexts that it has used
}

TEST_P(StreamTest, DeferredExpertsArriveWithTheNextLayer) {
  DeviceCall next(gpu, call.work.tokens, random);
  const auto step = [&] {
    layer->enqueue(call.batch, stream, {.deferred_experts = 1});
    layer->join(stream);
    enqueue(next, stream);
  };
  const Gpu::Graph graph = gpu.capture(stream, step);
  for (int round = 0; round < 40; ++round) {
    call.work = Workload(kShape, call.work.tokens, random);
    call.work.expert_ids[0] = -1;  // an unused slot is not the one to defer, however light
    call.work.router_weights[0] = 0;
    Workload heavy = call.work;
    Workload light = call.work;
    for (int first = 0; first < call.work.tokens * kShape.top_k; first += kShape.top_k) {
      const auto weights = call.work.router_weights.begin();
      const auto lightest = std::min_element(weights + std::max(first, 1), weights + first + kShape.top_k) - weights;
      for (int slot = first; slot < first + kShape.top_k; ++slot)
        (slot == lightest ? heavy : light).expert_ids[slot] = -1;
    }
    call.upload(stream);
    next.upload(stream);
    round % 2 == 0 ? step() : gpu.launch(graph, stream);
    std::vector<float> expected = blocking(next.work);
    std::ranges::transform(expected, blocking(light), expected.begin(), std::plus<>());
    ASSERT_TRUE(same_bits(call.download(stream), blocking(heavy)));
    ASSERT_TRUE(same_bits(next.download(stream), expected));
  }
  expect_eager_call_works(call);
}

TEST_P(StreamTest, ASixteenBitCallCanDeferToAnF32Call) {
  DeviceCall next(gpu, call.work.tokens, random);
  const auto states = gpu.allocate_pinned<std::uint16_t>(call.work.hidden_states.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    states[i] = kernels::float_to_bf16(call.work.hidden_states[i]);
    call.work.hidden_states[i] = std::bit_cast<float>(std::uint32_t{states[i]} << 16);
  }
  call.batch.hidden_states = {states.data(), DType::bf16};
  call.batch.output.type = DType::bf16;
  call.upload(stream);
  next.upload(stream);
  layer->enqueue(call.batch, stream, {.deferred_experts = kShape.top_k});
  layer->join(stream);
  enqueue(next, stream);
  std::vector<float> expected = blocking(next.work);
  std::ranges::transform(expected, blocking(call.work), expected.begin(), std::plus<>());
  EXPECT_TRUE(same_bits(next.download(stream), expected));
}

TEST_P(StreamTest, WorkersDoNotWakeWhenIdleAfterReplays) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  call.upload(stream);
  for (int replay = 0; replay < 100; ++replay) gpu.launch(graph, stream);
  enqueue(call, stream);
  gpu.synchronize(stream);
  expect_workers_to_fall_silent();

  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
}

TEST_P(StreamTest, TasksMayUseStreamsEvenDuringShutdown) {
  const auto enqueue_later = [this] {
    std::this_thread::sleep_for(20ms);
    enqueue(call, stream);
  };
  call.upload(stream);
  backend->queue().enqueue(enqueue_later).get();
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  TaskFuture<void> late = backend->queue().enqueue(enqueue_later);
  backend.reset();
  EXPECT_NO_THROW(late.get());
  gpu.synchronize(stream);
}

// Only the simulated driver can count its allocations, or pretend to be old.
class SimulatedTest : public StreamFixture {};

TEST_P(SimulatedTest, StagingIsReusedAndThenFreed) {
  if (simulated() == nullptr) GTEST_SKIP() << "this is a real driver";
  const auto allocations = simulated()->allocations;
  const Stream other = gpu.new_stream();
  call.upload(stream);
  const std::size_t at_start = allocations();
  for (int round = 0; round < 200; ++round) {
    enqueue(call, stream);
    gpu.synchronize(stream);
    gpu.launch(gpu.capture(other, [&] { enqueue(call, other); }), other);
    gpu.synchronize(other);
  }
  EXPECT_LE(allocations(), at_start + 8);  // a destroyed graph's staging area comes back a little later

  Backend eager_only({.handoff = GetParam()});
  const Layer own = eager_only.load(experts);
  const std::size_t before = allocations();
  own.enqueue(call.batch, stream);
  own.join(stream);
  gpu.synchronize(stream);
  EXPECT_EQ(allocations(), before + 1);
  eager_only = Backend();
  EXPECT_EQ(allocations(), before);
}

TEST_P(SimulatedTest, SixteenBitArraysPinHalfAsMuch) {
  if (simulated() == nullptr) GTEST_SKIP() << "this is a real driver";
  DeviceCall large(gpu, 500, random);
  const auto pinned_for = [&](DType type) {
    restart({});
    large.batch.hidden_states.type = large.batch.output.type = type;
    const std::size_t before = simulated()->pinned_bytes();
    const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(large, stream); });
    return static_cast<double>(simulated()->pinned_bytes() - before);
  };
  EXPECT_NEAR(pinned_for(DType::bf16) / pinned_for(DType::f32), 0.5, 0.01);
}

TEST_P(SimulatedTest, AFaultyDriverGetsHostFunctions) {
  if (simulated() == nullptr) GTEST_SKIP() << "this is a real driver";
  for (const char* fault : {"refused", "uncapturable", "deaf"}) {
    SCOPED_TRACE(fault);
    const Variable faulty("HOSTMOE_SIMULATE_FAULT", fault);
    if (GetParam() == Handoff::memory_operations) {
      EXPECT_TRUE(fails_with([&] { layer->enqueue(call.batch, stream); }, {"memory operations"}));
      continue;
    }
    backend.emplace();
    layer = backend->load(experts, {.kernels = Kernels::builtin});
    expect_eager_call_works(call);
    EXPECT_NE(backend->info().warnings.back().find("host functions"), std::string::npos);
  }
}

int workers_for_every_cpu() { return std::max(3, static_cast<int>(std::thread::hardware_concurrency())); }

// With so long a budget, only a worker that leaves its core to another thread goes to sleep.
TEST_P(StreamTest, OneWorkerLeavesItsCoreToTheThreadThatDrivesTheGpu) {
  restart({.threads = workers_for_every_cpu(), .spin_budget = std::chrono::hours(1)});
  const std::vector<float> expected = blocking(call.work);
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  const auto sleepers = [&] {
    const Counters counters = backend->counters();
    return counters.sleeps - counters.wake_ups;
  };
  for (int step = 0; step < 3; ++step) {
    call.upload(stream);
    step == 0 ? enqueue(call, stream) : gpu.launch(graph, stream);
    EXPECT_TRUE(same_bits(call.download(stream), expected));
    EXPECT_TRUE(eventually([&] { return sleepers() == 1; }));
  }
}

TEST_P(StreamTest, ThatWorkerComesBackWhenAllOthersAreInTasks) {
  const int workers = workers_for_every_cpu();
  restart({.threads = workers});
  const std::vector<float> expected = blocking(call.work);
  for (int round = 0; round < 20; ++round) {
    expect_eager_call_works(call);
    std::latch begun(workers - 1);
    std::latch delivered(1);
    std::vector<TaskFuture<void>> tasks;
    for (int task = 1; task < workers; ++task) {
      tasks.push_back(backend->queue().enqueue([&] {
        begun.count_down();
        delivered.wait();
      }));
    }
    if (round % 2 == 0) begun.wait();
    call.upload(stream);
    enqueue(call, stream);
    EXPECT_TRUE(same_bits(call.download(stream), expected));
    delivered.count_down();
    for (TaskFuture<void>& task : tasks) task.get();
  }
}

TEST_P(StreamTest, AVariableChoosesTheHandoff) {
  const Variable chosen("HOSTMOE_HANDOFF", name_handoff({GetParam(), 0}).c_str());
  EXPECT_EQ(Backend().probe_cuda(), GetParam());
  EXPECT_EQ(Backend({.handoff = Handoff::host_functions}).probe_cuda(), Handoff::host_functions);
  const Variable misspelt("HOSTMOE_HANDOFF", "callbacks");
  EXPECT_TRUE(fails_with([] { Backend(); }, {"HOSTMOE_HANDOFF", "host_functions", "callbacks"}));
}

TEST_P(StreamTest, WorksThroughTheCInterface) {
  auto options = blank<hostmoe_backend_options>();
  options.handoff =
      GetParam() == Handoff::host_functions ? HOSTMOE_HANDOFF_HOST_FUNCTIONS : HOSTMOE_HANDOFF_MEMORY_OPERATIONS;
  const CBackend c_backend = make_c_backend(&options);
  auto builtin = blank<hostmoe_layer_options>();
  builtin.kernels = HOSTMOE_KERNELS_BUILTIN;
  const CLayer c_layer = CExperts(experts).load(c_backend, &builtin);
  hostmoe_error error{};
  const auto round_trip = [&] {
    const hostmoe_batch batch = c_batch(call.batch);
    call.upload(stream);
    EXPECT_EQ(hostmoe_layer_enqueue(c_layer.get(), &batch, stream.handle, &error), HOSTMOE_OK) << error.message;
    const hostmoe_status joined = hostmoe_layer_join(c_layer.get(), stream.handle, &error);
    const std::vector<float> output = call.download(stream);
    return std::pair(output, joined != HOSTMOE_OK ? joined : hostmoe_backend_check_streams(c_backend.get(), &error));
  };
  EXPECT_EQ(round_trip(), std::pair(blocking(call.work), hostmoe_status{HOSTMOE_OK}));

  call.work.expert_ids[0] = 99;
  const auto [output, status] = round_trip();
  EXPECT_TRUE(all_nan(output));
  EXPECT_EQ(status, HOSTMOE_INVALID_ARGUMENT);
  EXPECT_NE(std::strstr(error.message, "is 99"), nullptr) << error.message;
}

INSTANTIATE_TEST_SUITE_P(, StreamTest, each_handoff(), name_handoff);
INSTANTIATE_TEST_SUITE_P(, SimulatedTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
