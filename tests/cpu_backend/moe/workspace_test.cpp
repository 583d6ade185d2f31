// One workspace serves layers of all shapes, within its limit and within the memory that is free.
#include <sys/mman.h>

#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;

// The narrow layer's workspace is mostly for sorting, the wide one's for activations, and oneDNN has buffers of its
// own.
TEST(Workspace, LayersOfDifferentShapesKeepToOneLimit) {
  Random random(1);
  const Shape narrow{32, 32, 4096, 8};
  const Shape wide{2048, 512, 4, 2};
  std::array<std::pair<Shape, Kernels>, 3> loads = {
      {{narrow, Kernels::builtin}, {wide, Kernels::builtin}, {wide, Kernels::onednn}}};
  for (int order = 0; order < 3; ++order, std::ranges::rotate(loads, loads.begin() + 1)) {
    Backend backend({.threads = 2, .workspace_limit = 16 * kMebibyte});
    std::vector<std::tuple<Shape, Experts, Layer>> layers;
    for (const auto& [shape, kernels] : loads) {
      const Experts experts = random_experts(shape, Format::q8_0, random);
      layers.emplace_back(shape, experts, backend.load(experts, {.kernels = kernels}));
      EXPECT_LE(backend.workspace_bytes(), 16 * kMebibyte) << order;
    }
    for (const auto& [shape, experts, layer] : layers) {
      Workload work(shape, 20, random);
      layer.forward(work.batch());
      EXPECT_LE(work.error(experts), 0.03) << order;
    }
    EXPECT_GE(backend.workspace_bytes(), 15 * kMebibyte);
    EXPECT_EQ(count_mentions(backend.info().warnings, "workspace"), 0);
  }
}

std::size_t resident_within(void* start, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> present(divide_up(bytes, page));
  EXPECT_EQ(mincore(start, bytes, present.data()), 0);
  return page * std::ranges::count_if(present, [](unsigned char each) { return each % 2 == 1; });
}

TEST(Workspace, ALayerThatIsLoadedAlreadyFollowsWhenItShrinksAndGrows) {
  const Shape shape{2048, 32, 8, 8};
  Random random(2);
  moe::Engine engine({.threads = 4, .huge_pages = false});
  const moe::LoadedLayer layer(engine, random_experts(shape, Format::q8_0, random), {.kernels = Kernels::builtin});
  Workload work(shape, 1000, random);
  const auto output = [&] {
    std::ranges::fill(work.output, 0);
    moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
    engine.pool().run(job);
    job.rethrow();
    return work.output;
  };
  const std::size_t whole = engine.workspace_bytes();
  const auto resident = [&] { return resident_within(engine.workspace().fragment_sums(), whole - 2 * kMebibyte); };
  const std::vector<float> expected = output();
  ASSERT_GT(resident(), 50 * kMebibyte);

  engine.workspace().allow(16 * kMebibyte);
  EXPECT_TRUE(same_bits(output(), expected));
  EXPECT_LE(engine.workspace_bytes(), 16 * kMebibyte);
  EXPECT_LE(resident(), 16 * kMebibyte);

  engine.workspace().allow(0);
  EXPECT_TRUE(same_bits(output(), expected));
  EXPECT_EQ(engine.workspace().limits().tokens, moe::kShortChunkTokens);

  engine.workspace().allow(2 * whole);
  EXPECT_TRUE(same_bits(output(), expected));
  EXPECT_EQ(engine.workspace_bytes(), whole);
}

}  // namespace
}  // namespace hostmoe::test
