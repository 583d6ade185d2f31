// The default streams, and several GPUs from several threads.
#include <barrier>
#include <future>

#include "cpu_backend/cuda/driver.hpp"
#include "tests/cpu_backend/cuda/fixture.hpp"

namespace hostmoe::test {
namespace {

const Stream kNull(nullptr);
const Stream kLegacy(cuda::kLegacyStream);
const Stream kPerThread(cuda::kPerThreadStream);

// A new thread has no current context.
void on_new_thread(const std::function<void()>& action) { std::async(std::launch::async, action).get(); }

class DefaultStreamTest : public StreamFixture {};

TEST_P(DefaultStreamTest, EachHandleWorks) {
  for (const Stream each : {kNull, kLegacy, kPerThread}) {
    call.upload(each);
    enqueue(call, each);
    EXPECT_TRUE(same_bits(call.download(each), blocking(call.work)));
  }
  call.upload(kNull);
  layer->enqueue(call.batch, kNull);
  layer->join(kLegacy);
  EXPECT_TRUE(same_bits(call.download(kNull), blocking(call.work)));
}

TEST_P(DefaultStreamTest, AThreadNeedsNoContext) {
  for (const Stream each : {kNull, kPerThread}) {
    call.upload(stream);
    gpu.synchronize(stream);
    on_new_thread([&] {
      enqueue(call, each);
      layer->enqueue({}, each);
      layer->join(each);
      EXPECT_TRUE(fails_with([&] { layer->enqueue(call.work.batch(), each); }, {"no current CUDA context"}));
      EXPECT_TRUE(fails_with([&] { layer->join(each); }, {"no batch to join"}));
      EXPECT_TRUE(same_bits(call.download(each), blocking(call.work)));
    });
  }
}

TEST_P(DefaultStreamTest, PinnedArraysGiveAThreadItsContext) {
  const auto pinned = [&]<class T>(const std::vector<T>& values) {
    return std::ranges::copy(values, gpu.allocate_pinned<T>(values.size()).data()).out - values.size();
  };
  const Workload& work = call.work;
  float* output = pinned(work.output);
  const Batch batch{
      work.tokens, kShape.top_k, pinned(work.hidden_states), pinned(work.expert_ids), pinned(work.router_weights),
      output};
  on_new_thread([&] {
    layer->enqueue(batch, kNull);
    layer->join(kNull);
  });
  gpu.synchronize(kNull);
  EXPECT_TRUE(same_bits(std::vector(output, output + work.output.size()), blocking(work)));
}

// Their handles are equal, so they could be taken for one stream: under capture nothing else tells them apart.
TEST_P(DefaultStreamTest, EachThreadHasItsOwn) {
  DeviceCall second(gpu, call.work.tokens, random);
  call.upload(kPerThread);
  layer->enqueue(call.batch, kPerThread, {.deferred_experts = kShape.top_k});
  on_new_thread([&] { EXPECT_TRUE(fails_with([&] { layer->join(kPerThread); }, {"no batch to join"})); });
  layer->join(kPerThread);
  on_new_thread([&] {
    const Gpu::Graph graph = gpu.capture(kPerThread, [&] { enqueue(second, kPerThread); });
    second.upload(kPerThread);
    gpu.launch(graph, kPerThread);
    EXPECT_TRUE(same_bits(second.download(kPerThread), blocking(second.work)));
  });
  std::vector<float> expected = blocking(call.work);
  for (float& value : expected) value += value;
  enqueue(call, kPerThread);
  EXPECT_TRUE(same_bits(call.download(kPerThread), expected));
}

class TwoGpusTest : public StreamFixture {
 protected:
  void SetUp() override {
    if (Gpu::count() < 2) GTEST_SKIP() << "this needs two GPUs";
    far.emplace(far_gpu.emplace(1), call.work.tokens, random);
  }

  void TearDown() override { backend.reset(); }  // It must go before the contexts that it has used.

  std::optional<Gpu> far_gpu;
  std::optional<DeviceCall> far;
};

// With peer access, the wrong GPU's stream would not be refused. It would run at once, before the upload.
TEST_P(TwoGpusTest, TheDefaultStreamIsThatOfTheArrays) {
  Gpu near_gpu;
  (void)near_gpu.enable_peer_access(*far_gpu);
  const Gate gate(*far_gpu);
  for (const bool is_held : {false, true}) {
    far->work = Workload(kShape, far->work.tokens, random);
    if (is_held) gate.hold(kNull);
    far->upload(kNull);
    gpu.make_current();
    enqueue(*far, kNull);
    gpu.synchronize(kNull);
    if (is_held) gate.open();
    EXPECT_TRUE(same_bits(far->download(kNull), blocking(far->work)));
  }
}

TEST_P(TwoGpusTest, APoolsMemoryNamesItsGpu) {
  const std::size_t bytes = sizeof(float) * far->work.output.size();
  void* in_place = far_gpu->allocate_on(kNull, bytes);
  Batch batch = far->batch;
  batch.hidden_states.data = batch.output.data = in_place;
  far->upload(kNull);
  far_gpu->copy(kNull, in_place, far->batch.hidden_states.data, bytes);
  gpu.make_current();
  layer->enqueue(batch, kNull);
  layer->join(kNull);
  far_gpu->copy(kNull, far->batch.output.data, in_place, bytes);
  far_gpu->free_on(kNull, in_place);
  EXPECT_TRUE(same_bits(far->download(kNull), blocking(far->work)));
}

TEST_P(TwoGpusTest, OneThreadTellsItsJoinsApartByTheCurrentContext) {
  far->upload(kNull);
  call.upload(kNull);
  layer->enqueue(call.batch, kNull);
  EXPECT_TRUE(fails_with([&] { layer->enqueue(far->batch, kNull); }, {"another GPU"}));
  far_gpu->make_current();
  enqueue(*far, kNull);
  EXPECT_TRUE(same_bits(far->download(kNull), blocking(far->work)));
  layer->join(kNull);
  EXPECT_TRUE(same_bits(call.download(kNull), blocking(call.work)));
}

TEST_P(TwoGpusTest, ThreadsTellTheirJoinsApart) {
  std::barrier both(2);
  const auto serve = [&](DeviceCall* own) {
    for (int round = 0; round < 20; ++round) {
      own->upload(kNull);
      gpu.make_current();
      layer->enqueue(own->batch, kNull);
      both.arrive_and_wait();
      layer->join(kNull);
      EXPECT_TRUE(same_bits(own->download(kNull), blocking(own->work)));
    }
  };
  const std::jthread other(serve, &*far);
  serve(&call);
}

TEST_P(TwoGpusTest, AnotherGpusMemoryNeedsPeerAccess) {
  EXPECT_TRUE(fails_with([&] { layer->enqueue(far->batch, stream); }, {"hidden_states", "reach"}));
  Gpu near_gpu;
  if (!near_gpu.enable_peer_access(*far_gpu)) GTEST_SKIP() << "these GPUs are not peers";
  far->upload(kNull);
  far_gpu->synchronize(kNull);
  enqueue(*far, stream);
  gpu.synchronize(stream);
  EXPECT_TRUE(same_bits(far->download(kNull), blocking(far->work)));
}

// The gate stands for a collective, in which one GPU waits until another has got as far.
TEST_P(TwoGpusTest, AThreadThatWaitsForItsGpuHoldsUpNoOther) {
  if (simulated() == nullptr) GTEST_SKIP() << "a real driver need not wait";
  const Gate collective(gpu);
  call.upload(stream);
  collective.hold(stream);
  std::jthread first([&] { enqueue(call, stream); });
  EXPECT_TRUE(eventually([] { return simulated()->threads_waiting_for_a_device() == 1; }));
  far->upload(kNull);
  enqueue(*far, kNull);
  EXPECT_TRUE(same_bits(far->download(kNull), blocking(far->work)));
  EXPECT_EQ(backend->probe_cuda(1), GetParam());
  collective.open();
  first.join();
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
}

INSTANTIATE_TEST_SUITE_P(, DefaultStreamTest, each_handoff(), name_handoff);
INSTANTIATE_TEST_SUITE_P(, TwoGpusTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
