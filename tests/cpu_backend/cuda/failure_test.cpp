// Whatever goes wrong, the stream goes on, the output is NaN, and the next call on the host says why.
#include "tests/cpu_backend/cuda/fixture.hpp"

namespace hostmoe::test {
namespace {

class FailureTest : public StreamFixture {
 protected:
  Gate gate{gpu};

  // A call that allocates may wait for the device, so it must not meet a closed gate. This one warms up, and must be
  // repeated after a capture, which can take its staging area.
  void warm_up() { expect_eager_call_works(call); }
  void SetUp() override { warm_up(); }

  void enqueue_behind_gate() {
    call.upload(stream);
    gate.hold(stream);
    enqueue(call, stream);
  }

  void expect_failure(std::string_view cause) {
    EXPECT_TRUE(all_nan(call.download(stream)));
    EXPECT_TRUE(fails_with([&] { backend->check_streams(); }, {"CUDA stream", cause}));
    EXPECT_NO_THROW(backend->check_streams());
  }
};

TEST_P(FailureTest, ABadIdSpoilsOneCall) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  warm_up();
  call.work.expert_ids[4] = 77;
  enqueue_behind_gate();
  gate.open();
  expect_failure("is 77");

  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(all_nan(call.download(stream)));
  EXPECT_TRUE(fails_with([&] { layer->enqueue(call.batch, stream); }, {"is 77"}));

  call.work.reroute(random);
  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
}

TEST_P(FailureTest, AReplayPrintsItsFailureWithoutAnyCall) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  call.work.expert_ids[4] = 77;
  call.upload(stream);
  testing::internal::CaptureStderr();
  for (int replay = 0; replay < 3; ++replay) gpu.launch(graph, stream);
  gpu.synchronize(stream);
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_NE(printed.find("is 77"), std::string::npos) << printed;
  EXPECT_EQ(std::ranges::count(printed, '\n'), 1) << printed;
  expect_failure("is 77");
}

// To the workers, a stream that is held looks the same as one whose context has died.
TEST_P(FailureTest, NoWorkerKeepsSpinningForAStreamThatDoesNotCome) {
  enqueue_behind_gate();
  EXPECT_TRUE(eventually([&] {
    const Counters counters = backend->counters();
    return counters.sleeps - counters.wake_ups == backend->info().workers.size();
  }));
  const std::vector<float> expected = blocking(call.work);
  gate.open();
  EXPECT_TRUE(same_bits(call.download(stream), expected));
}

TEST_P(FailureTest, AJoinThatReportsAFailureStillDelivers) {
  call.work.expert_ids[0] = -5;
  call.upload(stream);
  layer->enqueue(call.batch, stream);
  bool reported = false;
  try {
    layer->join(stream);
  } catch (const Error&) {
    reported = true;
  }
  EXPECT_TRUE(all_nan(call.download(stream)));
  EXPECT_NE(reported, bool{fails_with([&] { (void)blocking(Workload(kShape, 1, random)); }, {"is -5"})});
}

TEST_P(FailureTest, ALayerDestroyedWithWorkInFlight) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  warm_up();
  enqueue_behind_gate();
  layer.reset();
  gate.open();
  expect_failure("destroyed");
  call.upload(stream);
  gpu.launch(graph, stream);
  expect_failure("destroyed");
}

TEST_P(FailureTest, ShutdownWithWorkInFlight) {
  enqueue_behind_gate();
  layer->enqueue(call.batch, stream);
  backend.reset();
  EXPECT_TRUE(fails_with([&] { layer->join(stream); }, {"shut down"}));
  EXPECT_TRUE(fails_with([&] { layer->enqueue(call.batch, stream); }, {"shut down"}));
  layer.reset();
  gate.open();
  EXPECT_TRUE(all_nan(call.download(stream)));
}

TEST_P(FailureTest, ShutdownBeforeTheStreamArrivesIsReported) {
  enqueue_behind_gate();
  backend->shut_down();
  gate.open();
  expect_failure("shut down");
}

TEST_P(FailureTest, ShutdownAfterTheStreamHasPassedIsNoFailure) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  gpu.launch(graph, stream);
  warm_up();
  backend->shut_down();
  EXPECT_NO_THROW(backend->check_streams());
}

TEST_P(FailureTest, RunningOutOfPinnedMemoryHarmsNothing) {
  if (simulated() == nullptr) GTEST_SKIP() << "this is a real driver";
  DeviceCall larger(gpu, kStagingTokens, random);
  const std::size_t usual = simulated()->limit_pinned(simulated()->pinned_bytes());
  const auto expect_refusal = [&] {
    EXPECT_TRUE(fails_with([&] { layer->enqueue(larger.batch, stream); }, {"cuMemHostAlloc"}));
  };
  expect_refusal();
  const Gpu::Graph graph = gpu.capture(stream, [&] {
    expect_refusal();
    enqueue(call, stream);
  });
  simulated()->limit_pinned(usual);
  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
  expect_eager_call_works(larger);
}

TEST_P(FailureTest, AGraphReplayedAfterEverythingIsGone) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  gpu.launch(graph, stream);
  gpu.synchronize(stream);
  layer.reset();
  backend.reset();
  for (int replay = 0; replay < 3; ++replay) {
    call.upload(stream);
    gpu.launch(graph, stream);
    EXPECT_TRUE(all_nan(call.download(stream)));
  }
}

TEST_P(FailureTest, AFailureReachesTheLayerThatItsDeferredExpertsWereFor) {
  DeviceCall bad(gpu, call.work.tokens, random);
  bad.work.expert_ids[0] = 99;
  bad.upload(stream);
  call.upload(stream);
  gate.hold(stream);
  layer->enqueue(bad.batch, stream, {.deferred_experts = 2});
  layer->join(stream);
  enqueue(call, stream);
  gate.open();
  expect_failure("is 99");
  expect_eager_call_works(call);
}

TEST_P(FailureTest, MisuseIsRefusedAndHarmsNothing) {
  EXPECT_TRUE(fails_with([&] { layer->join(stream); }, {"no batch to join"}));
  EXPECT_TRUE(fails_with([&] { layer->enqueue(call.work.batch(), stream); }, {"hidden_states", "pinned"}));
  EXPECT_TRUE(fails_with([&] { layer->enqueue(call.batch, stream, {.deferred_experts = 4}); }, {"deferred_experts"}));
  EXPECT_TRUE(fails_with([&] { (void)backend->probe_cuda(99); }, {"cuDeviceGet"}));
  layer->enqueue(call.batch, stream, {.deferred_experts = 1});
  EXPECT_TRUE(fails_with([&] { layer->enqueue(call.batch, stream); }, {"join it first"}));
  EXPECT_TRUE(fails_with([&] { (void)gpu.capture(stream, [&] { layer->join(stream); }); }, {"same capture"}));
  layer->join(stream);
  Batch shorter = call.batch;
  shorter.tokens = 1;
  EXPECT_TRUE(fails_with([&] { layer->enqueue(shorter, stream); }, {"deferred experts for 8 tokens"}));
  expect_eager_call_works(call);
}

TEST_P(FailureTest, ADeferredSumNeverReachesTheWrongCall) {
  const Layer twin = backend->load(experts);
  layer->enqueue(call.batch, stream, {.deferred_experts = 1});
  EXPECT_TRUE(fails_with([&] { twin.enqueue(call.batch, stream); }, {"join it before"}));
  layer->join(stream);
  EXPECT_TRUE(fails_with([&] { (void)gpu.capture(stream, [&] { enqueue(call, stream); }); }, {"capture", "dropped"}));
  gpu.synchronize(stream);
  expect_eager_call_works(call);

  const Gpu::Graph graph = gpu.capture(stream, [&] {
    layer->enqueue(call.batch, stream, {.deferred_experts = 1});
    layer->join(stream);
  });
  EXPECT_TRUE(fails_with([&] { enqueue(call, stream); }, {"capture", "dropped"}));
  expect_eager_call_works(call);
}

class ResetDeathTest : public StreamFixture {
 protected:
  // It ends the process, since a reset leaks what others have made on that GPU.
  [[noreturn]] void reset_and_go_on() {
    expect_eager_call_works(call);
    gpu.reset();
    stream = gpu.new_stream();
    DeviceCall later(gpu, 8, random);
    EXPECT_TRUE(fails_with([&] { layer->enqueue(later.batch, stream); }, {"reset"}));
    restart({});
    expect_eager_call_works(later);
    _exit(HasFailure() ? 1 : 0);
  }
};

TEST_P(ResetDeathTest, ABackendMayOutliveAResetOfItsGpu) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(reset_and_go_on(), testing::ExitedWithCode(0), "");
}

INSTANTIATE_TEST_SUITE_P(, ResetDeathTest, each_handoff(), name_handoff);
INSTANTIATE_TEST_SUITE_P(, FailureTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
