// The trials that decide whether to look ahead, on made-up timings.
#include "cpu_backend/moe/ahead/governor.hpp"

#include <gtest/gtest.h>

#include <array>

namespace hostmoe::test {
namespace {

class GovernorTest : public testing::Test {
 protected:
  // Looking ahead multiplies the call's time and the gap's by these factors. The layers differ, the calls have 5% of
  // noise, and now and then one is interrupted. Returns the share of the calls that looked ahead.
  double run(int calls, double call_factor, double gap_factor = 1) {
    int ahead = 0;
    for (int call = 0; call < calls; ++call) {
      const std::size_t layer = call % pairs_.size();
      const bool looks = governor.allows(pairs_[layer]);
      const std::size_t experts = 3 + random_() % 6;
      const double interruption = random_() % 50 == 0 ? 1e6 : 0;
      const double time =
          2e4 * static_cast<double>(experts * (1 + layer % 3)) * (looks ? call_factor : 1) * noise_(random_);
      const double gap = 1e5 * static_cast<double>(1 + layer % 4) * (looks ? gap_factor : 1);
      governor.note(pairs_[layer], {looks, in_nanoseconds(gap), in_nanoseconds(time + interruption), experts});
      ahead += looks ? 1 : 0;
    }
    return 1.0 * ahead / calls;
  }

  moe::ahead::Governor governor;

 private:
  static std::chrono::nanoseconds in_nanoseconds(double time) { return std::chrono::nanoseconds(std::lround(time)); }

  std::array<moe::ahead::Governor::Pair, 24> pairs_;
  std::mt19937 random_{1};
  std::normal_distribution<double> noise_{1, 0.05};
};

TEST_F(GovernorTest, StaysOnWhereItGains) {
  EXPECT_GT(run(100000, 0.9), 0.98);
  EXPECT_EQ(governor.pauses(), 0);
}

TEST_F(GovernorTest, TurnsOffWhereItLosesOrGainsNothing) {
  EXPECT_LT(run(100000, 1.03), 0.02);
  EXPECT_LT(run(100000, 1), 0.06);
}

TEST_F(GovernorTest, CountsWhatItCostsTheProgramsOwnThread) { EXPECT_LT(run(100000, 0.9, 1.3), 0.02); }

TEST_F(GovernorTest, FollowsAChange) {
  (void)run(50000, 1.05);
  (void)run(17000, 0.8);
  EXPECT_GT(run(10000, 0.8), 0.98);
  (void)run(4500, 1.05);
  EXPECT_LT(run(10000, 1.05), 0.02);
}

}  // namespace
}  // namespace hostmoe::test
