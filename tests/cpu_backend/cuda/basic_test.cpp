// Each test here needs one thing more than the one before, so on a new machine the first to fail names the cause.
#include "tests/cpu_backend/cuda/fixture.hpp"

namespace hostmoe::test {
namespace {

TEST(BasicDriverTest, CopiesWithoutHostmoe) {
  Gpu gpu;
  const Stream stream = gpu.new_stream();
  const auto words = gpu.allocate_pinned<int>(2);
  words[0] = 5;
  words[1] = 0;
  void* on_device = gpu.allocate(sizeof(int));
  gpu.copy(stream, on_device, words.data(), sizeof(int));
  gpu.copy(stream, &words[1], on_device, sizeof(int));
  gpu.synchronize(stream);
  EXPECT_EQ(words[1], 5);
}

class BasicTest : public StreamFixture {};

TEST_P(BasicTest, TheDriverHasTheHandoff) { EXPECT_EQ(backend->probe_cuda(), GetParam()); }

TEST_P(BasicTest, AnEmptyCallLoadsTheKernel) {
  EXPECT_NO_THROW(layer->enqueue({}, stream));
  EXPECT_NO_THROW(layer->join(stream));
  gpu.synchronize(stream);
}

TEST_P(BasicTest, OneCall) { expect_eager_call_works(call); }

TEST_P(BasicTest, OneGraph) {
  const Gpu::Graph graph = gpu.capture(stream, [&] { enqueue(call, stream); });
  call.upload(stream);
  gpu.launch(graph, stream);
  EXPECT_TRUE(same_bits(call.download(stream), blocking(call.work)));
}

INSTANTIATE_TEST_SUITE_P(, BasicTest, each_handoff(), name_handoff);

}  // namespace
}  // namespace hostmoe::test
