// What an in-place layer reads from a real disk, as the kernel counts it.
#include "bench/layer/disk.hpp"
#include "sources/row_source.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

class PagerTest : public testing::Test {
 protected:
  static constexpr Shape kLayer{1024, 512, 24, 2};
  static constexpr double kExpertBytes = 3.0 * 1024 * 512 * 34 / 32;

  void SetUp() override {
    GgufBuilder builder;
    builder.add_layer(0, source);
    builder.write(file.path());
    experts = Checkpoint::open(file.path()).experts(0);
    // This brings in the program's own pages, which would count as reads too.
    backend.load(experts, kInPlace).forward(work.batch());
    evict();
    const std::array files = {file.path()};
    if (experts_read_by([&] { bench::time_reads(files, 1, 1 << 20, bench::Reading::cached, random); }) == 0) {
      GTEST_SKIP() << "the temporary folder is not on a disk";
    }
    evict();
  }

  void evict() const {
    for (const Projection* projection : {&experts.gate, &experts.up, &experts.down}) {
      for (int expert = 0; expert < experts.count; ++expert) projection->source->release(expert);
    }
    bench::drop_from_page_cache(std::array{file.path()});
  }

  static double experts_read_by(const std::function<void()>& action) {
    const double before = bench::bytes_read_from_storage();
    action();
    return (bench::bytes_read_from_storage() - before) / kExpertBytes;
  }

  double experts_read_for(const Layer& layer, const std::vector<std::int32_t>& ids) {
    work.expert_ids = ids;
    return experts_read_by([&] { layer.forward(work.batch()); });
  }

  const LayerOptions kInPlace{.layout = Layout::in_place};
  Random random{1};
  Experts source = random_experts(kLayer, Format::q8_0, random);
  Workload work{kLayer, 1, random};
  TemporaryFile file{"pager.gguf"};
  Experts experts;
  Backend backend;
};

TEST_F(PagerTest, AColdCallReadsItsExpertsAndNoMore) {
  const Layer layer = backend.load(experts, kInPlace);
  EXPECT_NEAR(experts_read_for(layer, {5, 17}), 2, 0.1);
  EXPECT_LE(work.error(source), 0.018);
  EXPECT_NEAR(experts_read_for(layer, {17, 9}), 1, 0.05);
  EXPECT_EQ(experts_read_for(layer, {5, 9}), 0);
}

TEST_F(PagerTest, TakingThePresentExpertsFirstChangesNoBit) {
  Backend many({.threads = 7});
  const Layer packed = backend.load(source, {.kernels = Kernels::builtin});
  for (const int tokens : {1, 6, 200}) {
    const Layer layer = many.load(experts, {.kernels = Kernels::builtin, .layout = Layout::in_place});
    Workload own({kLayer.hidden, kLayer.intermediate, kLayer.experts, 8}, tokens, random);
    packed.forward(own.batch());
    const std::vector<float> expected = std::exchange(own.output, std::vector<float>(own.output.size()));
    evict();
    layer.fetch(std::array{1, 4, 5, 9, 12, 13, 14, 18, 20, 22, 23});
    EXPECT_GT(experts_read_by([&] { layer.forward(own.batch()); }), 0.9);
    EXPECT_TRUE(same_bits(own.output, expected)) << tokens;
  }
}

TEST_F(PagerTest, OnceEvictionHasBeenSeenEveryCallAsks) {
  const Layer layer = backend.load(experts, kInPlace);
  for (int call = 0; call < 31; ++call) {
    evict();
    experts_read_for(layer, {5, 17});
  }
  for (int call = 0; call < 3; ++call) {
    evict();
    EXPECT_NEAR(experts_read_for(layer, {5, 17}), 2, 0.1);
  }
}

TEST_F(PagerTest, ARuntimeCanFetchAhead) {
  const Layer layer = backend.load(experts, {.layout = Layout::in_place, .left_out = {7}});
  EXPECT_NEAR(experts_read_by([&] { layer.fetch(std::array{3, -1, 7, 20, kLayer.experts}); }), 2, 0.1);
  EXPECT_EQ(experts_read_for(layer, {20, 3}), 0);
  EXPECT_TRUE(fails_with([&] { layer.fetch(std::array{25}); }, {"no expert 25"}));
}

}  // namespace
}  // namespace hostmoe::test
