// Which tier a backend takes, and that every format runs on it. Emulators run these as other CPUs.
#include <cstdlib>

#include "tests/support/common.hpp"
#include "tests/support/tables.hpp"

namespace hostmoe::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment

class TierTest : public testing::TestWithParam<const kernels::KernelTable*> {};

TEST_P(TierTest, RunsEveryFormat) {
  const std::string isa = GetParam()->isa;
  if (std::ranges::count(usable_isas(), isa) == 0) {
    ASSERT_TRUE(fails_with([&] { Backend({.isa = isa}); }, {isa, "this CPU runs: portable"}));
    GTEST_SKIP() << "this CPU lacks " << isa << ": none of its tests ran";
  }
  Backend backend({.isa = isa});
  Random random(1);
  for (const Format format : all_formats()) {
    const int side = std::max(kernels::format_info(format).row_multiple, 64);
    const Shape shape{side, side, 1, 1};
    const Experts experts = random_experts(shape, format, random);
    Workload work(shape, 2, random);
    backend.load(experts, {.kernels = Kernels::builtin}).forward(work.batch());
    EXPECT_LE(work.error(experts), 0.03) << format_name(format);
  }
}

INSTANTIATE_TEST_SUITE_P(, TierTest, testing::ValuesIn(kernels::built_tables()), testing::PrintToStringParamName());

// An emulator that hides a feature would otherwise pass on a lower tier.
TEST(Dispatch, TakesTheBestTier) {
  unsetenv("HOSTMOE_ISA");
  const char* expected = std::getenv("HOSTMOE_EXPECTED_ISA");
  EXPECT_EQ(Backend().info().isa, expected != nullptr ? expected : usable_isas().back());
}

TEST(Dispatch, TheEnvironmentCapsTheTierUnlessTheOptionDoes) {
  setenv("HOSTMOE_ISA", "portable", 1);
  EXPECT_EQ(Backend().info().isa, "portable");
  setenv("HOSTMOE_ISA", "mmx", 1);
  EXPECT_TRUE(fails_with([] { Backend(); }, {"'mmx' in HOSTMOE_ISA"}));
  EXPECT_EQ(Backend({.isa = "portable"}).info().isa, "portable");
  unsetenv("HOSTMOE_ISA");
}

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace hostmoe::test
