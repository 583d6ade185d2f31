// How a call is cut and shared out, also on machines with more cores than this one.
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "cpu_backend/moe/schedule/plan.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

moe::Outline outline_for(Shape shape, const std::vector<int>& workers) {
  std::vector<topology::Partition> partitions;
  for (const int count : workers) partitions.push_back({std::nullopt, count});
  const Experts experts = fixtures::experts_without_weights(shape, {Format::q4_0, Format::q4_0, Format::q8_0});
  return moe::outline_of(experts, {}, partitions);
}

std::vector<std::int32_t> random_ids(Shape shape, int tokens, Random& random) {
  return Workload({1, 1, shape.experts, shape.top_k}, tokens, random).expert_ids;
}

TEST(Schedule, OneTokenGivesEachOf192WorkersItsShare) {
  Random random(1);
  for (const Shape shape : {Shape{2048, 768, 8, 8}, Shape{2880, 2880, 4, 4}, Shape{4096, 2048, 6, 6}}) {
    for (const int nodes : {2, 8}) {
      std::vector<double> weights(192);
      const moe::Outline outline = outline_for(shape, std::vector(nodes, 192 / nodes));
      for (const moe::PlannedPhase& phase : moe::plan_call(outline, random_ids(shape, 1, random), shape.top_k)) {
        for (int worker = 0; worker < 192; ++worker) weights[worker] += phase.dealt[worker].weights;
      }
      const double mean = 3.0 * shape.hidden * shape.intermediate * shape.top_k / 192;
      EXPECT_GE(std::ranges::min(weights) / mean, 0.85) << shape.hidden << " on " << nodes << " nodes";
      EXPECT_LE(std::ranges::max(weights) / mean, 1.15) << shape.hidden << " on " << nodes << " nodes";
    }
  }
}

TEST(Schedule, TheCostsAddUpToTheLayersWhateverTheCut) {
  Random random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    Shape shape{32 * up_to(40), 32 * up_to(40), up_to(40)};
    shape.top_k = up_to(shape.experts);
    const int tokens = up_to(trial % 4 == 0 ? 3000 : 8);
    const std::vector<std::int32_t> ids = random_ids(shape, tokens, random);
    moe::Cost total;
    for (const auto& phase : moe::plan_call(outline_for(shape, {up_to(96), up_to(96)}), ids, shape.top_k)) {
      if (phase.kind != moe::PhaseKind::gate_up && phase.kind != moe::PhaseKind::down) continue;
      for (const moe::Cost& cost : phase.dealt) total += cost;
    }
    const double expert_weights = 3.0 * shape.hidden * shape.intermediate;
    ASSERT_DOUBLE_EQ(total.operations, 2 * expert_weights * tokens * shape.top_k) << trial;
    // Two matrices have 18 bytes for 32 weights, and one has 34.
    ASSERT_NEAR(total.bytes / total.weights, (18 + 18 + 34) / 96.0, 1e-9) << trial;
    if (tokens == 1) {
      ASSERT_DOUBLE_EQ(total.weights, expert_weights * shape.top_k) << trial;
    }
  }
}

TEST(Schedule, ARealCallMakesThePlannedCuts) {
  const Shape shape{416, 288, 7, 3};
  Random random(4);
  moe::Engine engine({.threads = 5, .topology = "pack:2 [numa] core:3 pu:1"});
  const moe::LoadedLayer layer(engine, random_experts(shape, Format::q4_0, random), {});
  for (const int tokens : {1, 200, 1100}) {
    Workload work(shape, tokens, random);
    work.expert_ids[0] = -1;
    moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
    std::vector<int> tiles(2);
    runtime::Phase phase{tiles};
    for (const auto& planned : moe::plan_call(layer.computation().outline, work.expert_ids, shape.top_k)) {
      ASSERT_TRUE(job.next_phase(phase));
      EXPECT_EQ(job.phase_kind(), planned.kind);
      EXPECT_EQ(tiles, planned.tiles);
      for (int partition = 0; partition < 2; ++partition) {
        for (int tile = 0; tile < tiles[partition]; ++tile) job.run_tile({partition, tile});
      }
    }
    EXPECT_FALSE(job.next_phase(phase));
    EXPECT_NE(work.output.back(), 0);
  }
}

// One worker has enough whole tiles, and many have not.
TEST(Schedule, TilesInFragmentsGiveTheSameBits) {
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
