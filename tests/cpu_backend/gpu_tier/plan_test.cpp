#include "cpu_backend/gpu_tier/plan.hpp"

#include <numeric>

#include "cpu_backend/gpu_tier/cache_policy.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::gpu_tier {
namespace {

// These are about Qwen3-235B's at 4 bits, on 16 cores and a link of 25 GB/s.
constexpr GpuRates kRates{.cpu_expert = 120e-6,
                          .cpu_route = 16e-6,
                          .cpu_write = 200e-6,
                          .upload = 400e-6,
                          .gpu_expert = 12e-6,
                          .gpu_route = 0.4e-6,
                          .gpu_call = 150e-6};
constexpr int kExperts = 128;
constexpr int kWaveFrames = 25;

std::vector<int> rising_routes(int step) {
  std::vector<int> routes(kExperts);
  for (int expert = 0; expert < kExperts; ++expert) routes[expert] = expert * step;
  return routes;
}

TEST(Split, TheCpuTakesTheExpertsWithTheFewestRoutesAndBothEndTogether) {
  const std::vector<int> routes = rising_routes(2);
  const PromptSplit split = split_prompt(routes, std::vector<std::uint8_t>(kExperts), kRates, kWaveFrames);
  const int streamed = static_cast<int>(split.streamed.size());
  ASSERT_GT(streamed, kExperts / 2);
  ASSERT_LT(streamed, kExperts - 8);
  for (int i = 0; i < streamed; ++i) EXPECT_EQ(split.streamed[i], kExperts - 1 - i);
  const double cpu =
      std::accumulate(routes.begin(), routes.end() - streamed, 0) * kRates.cpu_route + streamed * kRates.cpu_write;
  EXPECT_NEAR(cpu / (streamed * kRates.upload), 1, 0.1);
  EXPECT_LT(split.seconds, (kExperts - 1) * kRates.upload);
}

TEST(Split, TheCpuGetsNoShareThatSavesLessThanItsRoundTrip) {
  const auto streamed = [](double round_trip) {
    return split_prompt(std::vector(kExperts, 500), std::vector<std::uint8_t>(kExperts), kRates, kWaveFrames,
                        round_trip)
        .streamed.size();
  };
  EXPECT_LT(streamed(0), kExperts);
  EXPECT_EQ(streamed(5e-3), kExperts);
}

TEST(Split, NeitherUnusedNorResidentExpertsAreStreamed) {
  std::vector<std::uint8_t> is_on_gpu(kExperts);
  is_on_gpu.back() = 1;
  const PromptSplit split =
      split_prompt(rising_routes(10000), is_on_gpu, {.cpu_route = 1, .upload = 1e-3}, kWaveFrames);
  ASSERT_EQ(split.streamed.size(), kExperts - 2);
  EXPECT_EQ(split.streamed.front(), kExperts - 2);
  EXPECT_EQ(split.streamed.back(), 1);
}

TEST(Split, NothingIsStreamedIfWritingTakesLongerThanComputing) {
  const std::vector<std::uint8_t> nowhere(kExperts);
  EXPECT_TRUE(split_prompt(std::vector(kExperts, 4), nowhere, kRates, kWaveFrames).streamed.empty());
  EXPECT_TRUE(split_prompt(rising_routes(2), nowhere, kRates, 0).streamed.empty());
}

TEST(Way, FollowsTheRates) {
  const auto way = [](const GpuRates& rates, int cache_frames, int tokens, bool is_captured) {
    return choose_way(rates, {kExperts, kWaveFrames, cache_frames, 8192}, tokens, 8, is_captured);
  };
  EXPECT_EQ(way(kRates, 0, 100, false), GpuWay::cpu);
  EXPECT_EQ(way(kRates, 0, 1000, false), GpuWay::waves);
  EXPECT_EQ(way(kRates, 0, 1000, true), GpuWay::cpu);
  EXPECT_EQ(way(kRates, 16, 1000, true), GpuWay::cache);
  EXPECT_EQ(way(kRates, 16, 4000, true), GpuWay::cpu);
  EXPECT_EQ(way(kRates, 16, 1, false), GpuWay::cache);

  GpuRates slow_link = kRates;
  slow_link.upload *= 1000;
  EXPECT_EQ(way(slow_link, 0, 1000, false), GpuWay::cpu);
  GpuRates slow_launches = kRates;
  slow_launches.gpu_call = 1e-3;
  EXPECT_EQ(way(slow_launches, 16, 1, false), GpuWay::cpu);
  EXPECT_EQ(way(slow_launches, 16, 1, true), GpuWay::cache);
  GpuRates slow_kernel = kRates;
  slow_kernel.gpu_expert = 2 * kRates.cpu_expert;
  EXPECT_EQ(way(slow_kernel, 16, 1, true), GpuWay::cpu);
}

class PolicyTest : public testing::Test {
 protected:
  int uploads() {
    int count = 0;
    while (policy.reserve(demand)) ++count;
    policy.settle(true);
    return count;
  }

  int decode(std::initializer_list<int> experts) {
    std::vector<std::uint64_t> slots(6);
    for (const int expert : experts) ++slots[expert];
    demand.observe(slots);
    return uploads();
  }

  Demand demand{6, 2};
  CachePolicy policy{{1, 2, 3, 4, 5}, 6, 2};
};

TEST_F(PolicyTest, FollowsALastingChangeButNotExpertsThatTakeTurns) {
  EXPECT_EQ(uploads(), 2);
  int uploaded = 0;
  for (int token = 0; token < 200; ++token) uploaded += token % 2 == 0 ? decode({1, 2}) : decode({3, 4});
  EXPECT_EQ(uploaded, 0);
  for (int token = 0; token < 20; ++token) uploaded += decode({0, 5});
  EXPECT_EQ(uploaded, 1);
  EXPECT_TRUE(policy.frame_of(5));
  EXPECT_FALSE(policy.frame_of(0));  // It is no candidate.
}

TEST_F(PolicyTest, AFrameServesNobodyUntilItsUploadHasArrived) {
  uploads();
  demand.observe(std::vector<std::uint64_t>{0, 0, 500, 0, 0, 500});
  const Move move = policy.reserve(demand).value();
  EXPECT_EQ(move.expert, 5);
  EXPECT_FALSE(policy.frame_of(1) || policy.frame_of(5) || policy.reserve(demand));
  policy.settle(false);
  EXPECT_FALSE(policy.frame_of(1) || policy.frame_of(5));
  EXPECT_EQ(uploads(), 1);
  EXPECT_EQ(policy.frame_of(5), move.frame);
}

}  // namespace
}  // namespace hostmoe::gpu_tier
