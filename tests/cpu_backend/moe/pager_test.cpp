// What an in-place layer reads from a real disk, as the kernel counts it.
#include <numeric>
#include <thread>

#include "bench/layer/disk.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "sources/source.hpp"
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
      for (int expert = 0; expert < experts.count; ++expert) projection->source.rows->release(expert);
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

// A prompt on one worker, which has just begun to read all the experts from the disk.
class BackgroundReadTest : public PagerTest {
 protected:
  static constexpr double kOneStep = 0.2;  // It is a share of an expert, with room for the pages on the edges.

  void SetUp() override {
    PagerTest::SetUp();
    if (IsSkipped()) return;
    layer.emplace(engine, experts, LayerOptions{.kernels = Kernels::builtin, .layout = Layout::in_place});
    std::iota(prompt_work.expert_ids.begin(), prompt_work.expert_ids.end(), 0);
    Batch batch = prompt_work.batch();
    batch.background = true;
    prompt.emplace(engine.workspace(true), layer->computation(), batch);
    const double before = bench::bytes_read_from_storage();
    engine.pool().submit(*prompt);
    while (bench::bytes_read_from_storage() == before && !prompt->done()) std::this_thread::yield();
  }

  // A thread that waits in the pool could take over the worker's part.
  static void watch(const runtime::Job& job) {
    while (!job.done()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  Workload prompt_work{kLayer, kLayer.experts / kLayer.top_k, random};
  moe::Engine engine{{.threads = 1}};
  std::optional<moe::LoadedLayer> layer;
  std::optional<moe::ForwardJob> prompt;
};

TEST_F(BackgroundReadTest, CancellingEndsItWithinAStep) {
  engine.pool().cancel(*prompt);
  EXPECT_LE(experts_read_by([&] { watch(*prompt); }), kOneStep);
}

TEST_F(BackgroundReadTest, AnotherCallOvertakesItWithinAStepAndChangesNoBit) {
  struct Token final : runtime::Job {
    bool next_phase(runtime::Phase& phase) override {
      phase = {.runs = 1};
      return bytes_read == 0;
    }
    void run_tile(runtime::TileId /*tile*/) override { bytes_read = bench::bytes_read_from_storage(); }
    double bytes_read = 0;
  } token;
  engine.pool().submit(token);
  const double at_submission = bench::bytes_read_from_storage();
  watch(token);
  EXPECT_LE((token.bytes_read - at_submission) / kExpertBytes, kOneStep);

  watch(*prompt);
  const std::vector<float> output = std::exchange(prompt_work.output, std::vector<float>(prompt_work.output.size()));
  backend.load(source, {.kernels = Kernels::builtin}).forward(prompt_work.batch());
  EXPECT_TRUE(same_bits(output, prompt_work.output));
}

TEST_F(PagerTest, ARuntimeCanFetchAhead) {
  const Layer layer = backend.load(experts, {.layout = Layout::in_place, .left_out = {7}});
  EXPECT_NEAR(experts_read_by([&] { layer.fetch(std::array{3, -1, 7, 20, kLayer.experts}); }), 2, 0.1);
  EXPECT_EQ(experts_read_for(layer, {20, 3}), 0);
  EXPECT_TRUE(fails_with([&] { layer.fetch(std::array{25}); }, {"no expert 25"}));
}

}  // namespace
}  // namespace hostmoe::test
