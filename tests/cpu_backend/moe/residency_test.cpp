// Experts leave a loaded layer and come back, also while it is being called.
#include <atomic>
#include <numeric>
#include <thread>

#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

class ResidencyTest : public testing::TestWithParam<Layout> {
 protected:
  // An expert is whole pages in each of two partitions, also where a page has 64 KB, so sizes come out exactly.
  static constexpr Shape kShape{256, 128, 8, 3};
  static constexpr std::size_t kExpertBytes = sizeof(float) * 3 * kShape.hidden * kShape.intermediate;

  static LayerOptions options(std::vector<int> left_out = {}) {
    return {.kernels = Kernels::builtin, .layout = GetParam(), .left_out = std::move(left_out)};
  }

  static std::size_t bytes_for(std::size_t held) { return GetParam() == Layout::in_place ? 0 : held * kExpertBytes; }

  std::vector<float> output_of(const Layer& of) {
    of.forward(work.batch());
    return work.output;
  }

  Random random{6};
  Experts experts = random_experts(kShape, Format::f32, random);
  Workload work{kShape, 20, random};
  Backend backend{{.threads = 2, .topology = "pack:2 [numa] core:1 pu:1"}};
  Layer layer = backend.load(experts, options({5}));
};

TEST_P(ResidencyTest, ALayerIsAlwaysLikeOneThatWasLoadedSo) {
  layer.drop_experts(std::vector{0, 3, 3, 5, 7});
  EXPECT_TRUE(same_bits(output_of(layer), output_of(backend.load(experts, options({0, 3, 5, 7})))));
  EXPECT_EQ(layer.weight_bytes(), bytes_for(4));
  EXPECT_TRUE(fails_with([&] { (void)layer.unpack(3); }, {"dropped"}));
  layer.load_experts(experts, std::vector{5, 0, 1});
  EXPECT_TRUE(same_bits(output_of(layer), output_of(backend.load(experts, options({3, 7})))));
  EXPECT_EQ(layer.weight_bytes(), bytes_for(6));

  std::vector<std::uint64_t> hits(kShape.experts);
  for (const int expert : work.expert_ids) hits[expert] += 2;
  EXPECT_EQ(layer.reset_expert_hits(), hits);
  EXPECT_EQ(layer.expert_hits(), std::vector<std::uint64_t>(kShape.experts));
}

TEST_P(ResidencyTest, MappedAndQuantizedExpertsComeBackAsTheyWere) {
  LayerOptions mapped = options();
  mapped.expert_map = {7, 6, 5, 4, 0, 0, 1, 2};
  mapped.quantize_bits = GetParam() == Layout::in_place ? 0 : 4;
  layer = backend.load(experts, mapped);
  const std::vector<float> whole = output_of(layer);
  std::vector<int> all(kShape.experts);
  std::iota(all.begin(), all.end(), 0);
  layer.drop_experts(all);
  EXPECT_EQ(layer.weight_bytes(), 0);
  EXPECT_EQ(output_of(layer), std::vector<float>(whole.size()));
  layer.load_experts(experts, all);
  EXPECT_TRUE(same_bits(output_of(layer), whole));
}

TEST_P(ResidencyTest, BadRequestsChangeNothing) {
  const std::vector<float> before = output_of(layer);
  const std::vector absent{5};
  EXPECT_TRUE(fails_with([&] { layer.drop_experts(std::vector{1, 8}); }, {"no expert 8"}));
  EXPECT_TRUE(
      fails_with([&] { layer.load_experts(random_experts(kShape, Format::bf16, random), absent); }, {"differ"}));
  Experts scaled = experts;
  const std::vector<float> scales(kShape.experts, 2);
  scaled.up.scales = scales;
  EXPECT_TRUE(fails_with([&] { layer.load_experts(scaled, absent); }, {"differ"}));
  EXPECT_TRUE(fails_with([&] { backend.queue().enqueue([&] { layer.drop_experts(absent); }).get(); }, {"a task"}));
  EXPECT_TRUE(same_bits(output_of(layer), before));

  const Matrices up = backend.pack(experts.up, kShape.experts, kShape.intermediate, kShape.hidden);
  Experts sharing = experts;
  sharing.up = up.projection();
  EXPECT_TRUE(fails_with([&] { backend.load(sharing).drop_experts(absent); }, {"shares Matrices"}));

  backend.shut_down();
  if (GetParam() != Layout::in_place) {
    EXPECT_TRUE(fails_with([&] { layer.load_experts(experts, absent); }, {"shut down"}));
  }
  EXPECT_EQ(layer.weight_bytes(), bytes_for(7));
}

INSTANTIATE_TEST_SUITE_P(, ResidencyTest, testing::Values(Layout::packed, Layout::in_place));

// Each expert gets two tokens of its own, so a row of the output is that expert's or zero.
TEST(Residency, EachCallSeesAnExpertWhollyOrNotAtAll) {
  constexpr Shape kShape{32, 32, 6, 1};
  constexpr std::size_t kExpertBytes = sizeof(float) * 3 * kShape.hidden * kShape.intermediate;
  constexpr int kChanges = 10'000;
  Random random(7);
  const Experts experts = random_experts(kShape, Format::f32, random);
  Backend backend({.threads = 2, .spin_budget = std::chrono::microseconds(0)});
  Layer layer = backend.load(experts, {.kernels = Kernels::builtin});
  Workload whole(kShape, 2 * kShape.experts, random);
  for (int token = 0; token < whole.tokens; ++token) whole.expert_ids[token] = token / 2;
  layer.forward(whole.batch());

  std::atomic<int> seen{0};
  std::atomic<int> missed{0};
  const auto call = [&](const std::stop_token& stop, bool background) {
    for (Workload work = whole; !stop.stop_requested(); std::this_thread::yield()) {
      Batch batch = work.batch();
      batch.background = background;
      layer.forward(batch);
      for (std::size_t first = 0, each = 2 * kShape.hidden; first < work.output.size(); first += each) {
        const std::span rows = std::span(work.output).subspan(first, each);
        const bool is_there = std::ranges::equal(rows, std::span(whole.output).subspan(first, each));
        ASSERT_TRUE(is_there || std::ranges::count(rows, 0.0F) == std::ssize(rows));
        ++(is_there ? seen : missed);
      }
    }
  };
  const std::jthread callers[] = {std::jthread(call, false), std::jthread(call, true)};
  std::vector<bool> held(kShape.experts, true);
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  for (int change = 0; change < kChanges; ++change) {
    const std::array expert{static_cast<int>(random() % kShape.experts)};
    held[expert[0]] ? layer.drop_experts(expert) : layer.load_experts(experts, expert);
    held[expert[0]].flip();
    ASSERT_EQ(layer.weight_bytes(), (std::ranges::count(held, true) * kExpertBytes + page - 1) / page * page);
  }
  EXPECT_GT(seen, 0);
  EXPECT_GT(missed, 0);
}

}  // namespace
}  // namespace hostmoe::test
