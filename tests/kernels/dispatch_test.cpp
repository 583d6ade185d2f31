// Which tier a backend takes, and that every format runs on it. Emulators run these as other CPUs.
#include <cstdlib>

#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "kernels/onednn/primitives.hpp"
#include "tests/support/common.hpp"
#include "tests/support/tables.hpp"

namespace hostmoe::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment

class TierTest : public testing::TestWithParam<const kernels::KernelTable*> {};

TEST_P(TierTest, RunsEveryFormat) {
  const std::string isa = GetParam()->isa;
  if (std::ranges::count(usable_isas(), isa) == 0) {
    ASSERT_TRUE(fails_with([&] { Backend({.isa = isa}); }, {isa, "is not available"}));
    GTEST_SKIP() << "this CPU lacks " << isa << ": none of its tests ran";
  }
  Backend backend({.isa = isa});
  Random random(1);
  for (const Format format : all_formats()) {
    const int side = std::max(kernels::format_info(format).row_multiple, 64);
    const Shape shape{side, side, 1, 1};
    const Experts experts = random_experts(shape, format, random);
    const Layer layer = backend.load(experts, {.kernels = Kernels::builtin});
    // One expert gets them all, and the last count is more than a tile holds.
    for (const int tokens : {2, kernels::kMaxTileTokens + 1}) {
      Workload work(shape, tokens, random);
      layer.forward(work.batch());
      EXPECT_LE(work.error(experts, tokens > 2 ? 16 : 1), 0.03) << format_name(format);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, TierTest, testing::ValuesIn(kernels::built_tables()), testing::PrintToStringParamName());

// An emulator that hides a feature would otherwise pass on a lower tier.
TEST(Dispatch, TakesTheBestTier) {
  unsetenv("HOSTMOE_ISA");
  const char* expected = std::getenv("HOSTMOE_EXPECTED_ISA");
  std::vector<std::string> isas = usable_isas();
  if (!kernels::detect_cpu_features().amd) std::erase(isas, "avx512_bf16");
  EXPECT_EQ(Backend().info().isa, expected != nullptr ? expected : isas.back());
}

TEST(Dispatch, TheEnvironmentCapsTheTierUnlessTheOptionDoes) {
  setenv("HOSTMOE_ISA", "portable", 1);
  EXPECT_EQ(Backend().info().isa, "portable");
  setenv("HOSTMOE_ISA", "mmx", 1);
  EXPECT_TRUE(fails_with([] { Backend(); }, {"'mmx' in HOSTMOE_ISA"}));
  EXPECT_EQ(Backend({.isa = "portable"}).info().isa, "portable");
  unsetenv("HOSTMOE_ISA");
}

// oneDNN has only reference code for weights in this layout.
TEST(Dispatch, OneDnnsReferenceCodeIsRefused) {
  using Type = dnnl::memory::data_type;
  using Tag = dnnl::memory::format_tag;
  const dnnl::memory::desc plain({64, 64}, Type::f32, Tag::ab);
  const kernels::MatmulShape shape{plain, {{64, 64}, Type::f32, Tag::AB16b16a}, plain};
  EXPECT_TRUE(kernels::is_optimized({plain, plain, plain}));
  EXPECT_FALSE(kernels::is_optimized(shape));
  EXPECT_TRUE(fails_with([&] { kernels::Primitives({&shape, 1}, 1); }, {"no optimized matmul"}));
}

#ifdef __x86_64__

TEST(Dispatch, WithoutAvx2TakesSse4IfTheCpuHasThat) {
  unsetenv("HOSTMOE_ISA");
  EXPECT_STREQ(kernels::select_tier("", {.sse4 = true, .avx2 = true}).table.isa, "avx2");
  EXPECT_STREQ(kernels::select_tier("", {.sse4 = true}).table.isa, "sse4");
  EXPECT_STREQ(kernels::select_tier("", {}).table.isa, "portable");
  EXPECT_TRUE(fails_with([] { kernels::select_tier("sse4", {}); }, {"'sse4'", "this CPU runs: portable"}));
}

#endif

#if defined(__x86_64__) && !defined(HOSTMOE_SANITIZED)

// Sapphire Rapids, simulated: the answers are made up, and none of its instructions run.
kernels::CpuFeatures xeon(std::string (*enable_amx)()) {
  return {.sse4 = true,
          .avx2 = true,
          .avx_vnni = true,
          .avx512 = true,
          .avx512_vnni = true,
          .avx512_vbmi = true,
          .avx512_bf16 = true,
          .amx = true,
          .enable_amx = enable_amx};
}

std::string granted() { return ""; }

TEST(Amx, IsTakenWhenGrantedAndOtherwiseGivesWayAloud) {
  unsetenv("HOSTMOE_ISA");
  EXPECT_STREQ(kernels::select_tier("", xeon(granted)).table.isa, "amx");
  EXPECT_EQ(kernels::select_tier("", xeon(granted)).warning, "");
  const auto refusing = xeon([] { return std::string("no tiles"); });
  EXPECT_EQ(kernels::select_tier("", refusing).warning, "no tiles: using avx512_vbmi");
  EXPECT_STREQ(kernels::select_tier("", refusing).table.isa, "avx512_vbmi");
  EXPECT_TRUE(fails_with([&] { kernels::select_tier("amx", refusing); }, {"'amx'", "no tiles"}));

  const moe::Engine engine({}, {*kernels::usable_tables().front(), "no tiles"});
  EXPECT_EQ(std::ranges::count(engine.info().warnings, "no tiles"), 1);
}

// oneDNN asks for it too, when it is first used.
TEST(Amx, NamingALowerTierDoesNotAskForIt) {
  const auto watched = xeon([]() -> std::string { throw Error(ErrorKind::other, "requested"); });
  EXPECT_STREQ(kernels::select_tier("avx512_bf16", watched).table.isa, "avx512_bf16");
}

TEST(Amx, TheKernelRefusesItOnACpuWithout) {
  if (kernels::detect_cpu_features().amx) GTEST_SKIP() << "this CPU has it";
  EXPECT_TRUE(fails_with([] { kernels::select_tier("amx", xeon(kernels::enable_amx)); }, {"the kernel refuses"}));
}

// Without AMX, oneDNN runs the same primitives on AVX512-BF16 and VNNI.
TEST(Amx, TallTilesGoToOneDnnAndShortOnesDoNot) {
  if (!kernels::detect_cpu_features().avx512_bf16) GTEST_SKIP() << "this CPU lacks avx512_bf16";
  moe::Engine engine({}, kernels::select_tier("amx", xeon(granted)));
  Random random(2);
  for (const Format format : all_formats()) {
    SCOPED_TRACE(format_name(format));
    const Shape shape{256, 256, 1, 1};
    const Experts experts = random_experts(shape, format, random);
    for (const int tokens : {7, 48}) {
      Workload work(shape, tokens, random);
      const auto output_with = [&](const LayerOptions& options) {
        const moe::LoadedLayer layer(engine, experts, options);
        moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
        engine.pool().run(job);
        job.rethrow();
        EXPECT_LE(work.error(experts, 3), options.precise ? kPreciseLimit : error_limit(format, "amx"));
        return work.output;
      };
      const std::vector<float> automatic = output_with({});
      const bool stays_builtin =
          tokens == 7 || !(format == Format::bf16 || format == Format::fp8 || format == Format::mxfp8);
      EXPECT_EQ(same_bits(automatic, output_with({.kernels = Kernels::builtin})), stays_builtin);
      EXPECT_TRUE(same_bits(automatic, output_with({.layout = Layout::in_place})));
      output_with({.precise = true});
    }
  }
}

#endif

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace hostmoe::test
