// StreamCallOptions::owner lives for as long as a stream or a graph can use the call's arrays, and not much longer.
#include "tests/cpu_backend/cuda/fixture.hpp"

namespace hostmoe::test {
namespace {

class OwnerTest : public StreamFixture {
 protected:
  std::weak_ptr<int> enqueue_with_owner(Stream on) {
    const auto owner = std::make_shared<int>();
    layer->enqueue(call.batch, on, {.owner = owner});
    layer->join(on);
    return owner;
  }

  void SetUp() override { expect_eager_call_works(call); }
};

TEST_P(OwnerTest, EachGoesOnceItsOwnJoinIsPassed) {
  const Stream other = gpu.new_stream();
  const Gate first_gate(gpu);
  const Gate second_gate(gpu);
  first_gate.hold(stream);
  const std::weak_ptr<int> first = enqueue_with_owner(stream);
  gpu.follow(other, stream);
  second_gate.hold(stream);
  const std::weak_ptr<int> second = enqueue_with_owner(stream);
  enqueue(call, stream);
  EXPECT_FALSE(first.expired());

  first_gate.open();
  gpu.synchronize(other);
  enqueue(call, stream);
  EXPECT_TRUE(first.expired());
  EXPECT_FALSE(second.expired());

  second_gate.open();
  gpu.synchronize(stream);
  backend->shut_down();
  EXPECT_TRUE(second.expired());
}

TEST_P(OwnerTest, AGraphKeepsItUntilItIsDestroyed) {
  std::weak_ptr<int> owner;
  Gpu::Graph graph = gpu.capture(stream, [&] { owner = enqueue_with_owner(stream); });
  gpu.launch(graph, stream);
  expect_eager_call_works(call);
  expect_eager_call_works(call);
  EXPECT_FALSE(owner.expired());
  graph.reset();
  EXPECT_TRUE(eventually([&] {
    expect_eager_call_works(call);
    return owner.expired();
  }));
}

// The stream still writes NaN to the output then.
TEST_P(OwnerTest, ShutdownKeepsOneThatTheStreamHasNotPassed) {
  const Gate gate(gpu);
  gate.hold(stream);
  const std::weak_ptr<int> owner = enqueue_with_owner(stream);
  backend->shut_down();
  EXPECT_FALSE(owner.expired());
  gate.open();
  EXPECT_TRUE(all_nan(call.download(stream)));
}

TEST_P(OwnerTest, ItsDestructorMayUseTheBackend) {
  const Stream other = gpu.new_stream();
  DeviceCall inner(gpu, 2, random);
  inner.upload(other);
  layer->enqueue(call.batch, stream, {.owner = std::shared_ptr<void>(nullptr, [&](void*) { enqueue(inner, other); })});
  layer->join(stream);
  gpu.synchronize(stream);
  expect_eager_call_works(call);
  EXPECT_TRUE(same_bits(inner.download(other), blocking(inner.work)));
}

INSTANTIATE_TEST_SUITE_P(, OwnerTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
