// How a call is shared out on machines with more cores than this one.
#include "bench/phase_bench.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

TEST(Plan, OneTokenGivesEachOf192WorkersItsShare) {
  for (const Shape shape : {Shape{2048, 768, 8, 8}, Shape{2880, 2880, 4, 4}, Shape{4096, 2048, 6, 6}}) {
    Random random(1);
    const Experts experts = random_experts(shape, Format::q4_0, random);
    for (const char* machine : {"pack:2 [numa] core:96 pu:1", "pack:8 [numa] core:24 pu:1"}) {
      bench::PhaseBench phases({.topology = machine}, experts, shape.top_k, {.layout = Layout::in_place});
      const bench::PhaseTimings plan = phases.run(1, 0);
      EXPECT_GE(plan.least_share, 0.85) << shape.hidden << " on " << machine;
      EXPECT_LE(plan.most_share, 1.15) << shape.hidden << " on " << machine;
    }
  }
}

// One worker has enough whole tiles, and many have not.
TEST(Plan, TilesInPartsGiveTheSameBits) {
  const Shape shape{416, 288, 7, 3};
  Random random(2);
  Experts experts = random_experts(shape, Format::q4_0, random);
  const std::vector<float> bias(std::size_t{1} * shape.experts * shape.intermediate, 0.25F);
  experts.up.bias = bias;
  Backend alone({.threads = 1});
  Backend many({.threads = 19, .topology = "pack:2 [numa] core:10 pu:1"});
  for (const bool gated : {true, false}) {
    if (!gated) std::tie(experts.gate, experts.activation) = std::pair(Projection{}, Activation{ActivationKind::relu2});
    experts.router_weight_on_input = !gated;
    const Layer whole = alone.load(experts, {.kernels = Kernels::builtin});
    const Layer cut = many.load(experts, {.kernels = Kernels::builtin});
    for (const int tokens : {1, 5, 200, 1100}) {
      Workload work(shape, tokens, random);
      whole.forward(work.batch());
      const std::vector<float> expected = std::exchange(work.output, std::vector<float>(work.output.size()));
      cut.forward(work.batch());
      EXPECT_TRUE(same_bits(work.output, expected)) << tokens;
    }
  }
}

}  // namespace
}  // namespace hostmoe::test
