// How a call is cut and shared out, also on machines with more cores than this one.
#include <cmath>
#include <map>

#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "cpu_backend/moe/schedule/plan.hpp"
#include "cpu_backend/moe/schedule/zones.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

moe::Outline outline_for(Shape shape, const std::vector<int>& workers, Format format = Format::q4_0) {
  std::vector<topology::Partition> partitions;
  for (const int count : workers) partitions.push_back({std::nullopt, count});
  const Experts experts = fixtures::experts_without_weights(shape, {format, format, Format::q8_0});
  return moe::outline_of(experts, {}, partitions, BackendOptions().workspace_limit);
}

std::vector<std::int32_t> random_ids(Shape shape, int tokens, Random& random) {
  return Workload({1, 1, shape.experts, shape.top_k}, tokens, random).expert_ids;
}

// The nth expert is chosen about 1 / n^skew as often as the first, and a share of the slots is unused.
std::vector<std::int32_t> skewed_ids(Shape shape, int tokens, double skew, double unused, Random& random) {
  std::vector<double> popularity(shape.experts);
  for (int expert = 0; expert < shape.experts; ++expert) popularity[expert] = std::pow(expert + 1, -skew);
  std::ranges::shuffle(popularity, random);
  std::discrete_distribution<std::int32_t> choose(popularity.begin(), popularity.end());
  std::vector<std::int32_t> ids(std::size_t{1} * tokens * shape.top_k);
  for (std::int32_t& id : ids) id = std::bernoulli_distribution(unused)(random) ? -1 : choose(random);
  return ids;
}

moe::Cost total_of(const moe::PlannedPhase& phase) {
  moe::Cost total;
  for (const moe::Cost& cost : phase.dealt) total += cost;
  return total;
}

// Calls `visit` with each piece of a phase, for a batch that is one chunk.
template <class Visit>
void for_each_piece(moe::PhaseKind kind, const moe::Outline& outline, std::span<const std::int32_t> ids, int top_k,
                    Visit visit) {
  std::vector<int> routes(outline.experts);
  for (const std::int32_t id : ids) ++routes[id];
  std::vector<moe::ExpertRoutes> room(outline.experts);
  moe::Chunk chunk = moe::Chunk{.top_k = top_k}.next(std::ssize(ids) / top_k, outline, outline.limits);
  ASSERT_EQ(chunk.slots(), std::ssize(ids));
  chunk.experts = moe::list_experts(routes, room);
  const moe::Cut cut(kind, outline, chunk);
  for (int tile = 0; tile < cut.tiles(); ++tile) {
    cut.for_each_piece(tile, std::nullopt,
                       [&](const moe::Piece& piece, const auto&) { visit(piece, tile / cut.run_length(), cut); });
  }
}

constexpr std::array kRealShapes = {Shape{2048, 768, 128, 8}, Shape{2880, 2880, 32, 4}, Shape{4096, 2048, 256, 6},
                                    Shape{2560, 640, 512, 10}};

TEST(Schedule, EveryWorkerThatTakesPartIsWithin15PercentOfTheMean) {
  Random random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    Shape shape{32 * up_to(224), 32 * up_to(96), up_to(trial % 2 == 0 ? 512 : 32)};
    shape.top_k = up_to(std::min(shape.experts, 16));
    const int tokens = trial % 50 == 0 ? 8192 : up_to(1 << (trial % 14));
    const auto ids = skewed_ids(shape, tokens, trial % 3, trial % 5 == 0 ? 0.7 : 0, random);
    for (const int workers : {8, 32, 96, 192}) {
      const int nodes = 1 << (random() % 4);
      for (const auto& phase :
           moe::plan_call(outline_for(shape, std::vector(nodes, workers / nodes)), ids, shape.top_k)) {
        ASSERT_LE(phase.runs, workers);
        ASSERT_EQ(phase.dealt.empty(), !moe::has_products(phase.kind));
        const double mean = total_of(phase).work / phase.runs;
        for (const moe::Cost& cost : phase.dealt) ASSERT_NEAR(cost.work / mean, 1, 0.15) << trial << " on " << workers;
      }
    }
  }
}

constexpr std::array kLargeMachines = {"l3:2 core:8 pu:1",
                                       "l3:1 core:24 pu:1",
                                       "l3:4 core:6 pu:1",
                                       "l3:8 core:8 pu:1",
                                       "pack:2 [numa] l3:1 core:56 pu:1",
                                       "l3:12 core:8 pu:1",
                                       "pack:4 [numa] l3:4 core:8 pu:1",
                                       "pack:2 [numa] l3:12 core:8 pu:1",
                                       "l3:12 core:16 pu:1"};

// Calls `visit` with the matrix and first row of each panel that a piece multiplies. Down counts as the third matrix.
void for_each_panel(moe::PhaseKind kind, const moe::Piece& piece, auto visit) {
  if (piece.fragment) return visit(*piece.fragment / 2, piece.rows.first + *piece.fragment % 2 * kernels::kPanelRows);
  for (int row = piece.rows.first; row < piece.rows.end(); row += kernels::kPanelRows) {
    for (const int matrix : kind == moe::PhaseKind::down ? std::vector{2} : std::vector{0, 1}) visit(matrix, row);
  }
}

TEST(Schedule, WithZonesTheCacheThatReadsAPanelComputesIt) {
  Random random(4);
  for (const char* machine : kLargeMachines) {
    // One core is left to the GPU's thread in every other plan.
    for (const int spare : {0, 1}) {
      const topology::Topology topology(machine);
      const int workers = static_cast<int>(topology.cores().size()) - spare;
      const topology::Placement placement = topology::place_workers(topology.cores(), {.threads = workers});
      for (const Shape shape :
           {kRealShapes[0], kRealShapes[1], kRealShapes[2], kRealShapes[3], Shape{7168, 2048, 256, 8}}) {
        const Experts experts = fixtures::experts_without_weights(shape, {Format::q4_0, Format::q4_0, Format::q4_0});
        const moe::Zones zones =
            moe::make_zones(moe::outline_of(experts, {}, placement.partitions, 0), placement.seats);
        std::map<std::pair<int, int>, int> reading_cache;
        for (int worker = 0; worker < workers; ++worker) {
          for (int matrix = 0; const moe::ZoneShare& share : zones.shares[worker]) {
            for (int row = share.rows.first; row < share.rows.end(); row += kernels::kPanelRows)
              reading_cache[{matrix, row}] = placement.seats[worker].cache_domain;
            ++matrix;
          }
        }
        for (const int tokens : {1, 4}) {
          const std::vector<std::int32_t> ids = random_ids(shape, tokens, random);
          for (const moe::PhaseKind kind : {moe::PhaseKind::gate_up, moe::PhaseKind::down}) {
            std::vector<int> panels(workers);
            int far_panels = 0;
            for_each_piece(
                kind, zones.outline, ids, shape.top_k, [&](const moe::Piece& piece, int run, const moe::Cut& cut) {
                  int worker = 0;
                  while (topology::share_start(worker + 1, workers, cut.runs()) <= run) ++worker;
                  for_each_panel(kind, piece, [&](int matrix, int row) {
                    ++panels[worker];
                    far_panels += reading_cache.at({matrix, row}) != placement.seats[worker].cache_domain ? 1 : 0;
                  });
                });
            const double all = std::reduce(panels.begin(), panels.end());
            SCOPED_TRACE(testing::Message() << machine << " less " << spare << ", " << shape.hidden << ", " << tokens);
            EXPECT_LE(far_panels / all, 0.05);
            EXPECT_LE(std::ranges::max(panels), 1.3 * all / workers + 2);
          }
        }
      }
    }
  }
}

TEST(Schedule, ZonesChangeNoBit) {
  Random random(5);
  for (const char* machine :
       {"l3:1 core:2 pu:1", "l3:3 core:3 pu:1", "pack:2 [numa] l3:3 core:2 pu:1", "l3:7 core:3 pu:1"}) {
    Backend backend({.spin_budget = std::chrono::microseconds(1), .topology = machine, .look_ahead = true});
    for (const auto& [format, layout] :
         {std::pair(Format::q4_0, Layout::packed), std::pair(Format::bf16, Layout::in_place),
          std::pair(Format::iq2_xs, Layout::packed)}) {
      for (const bool is_gated : {true, false}) {
        Shape shape = odd_shape(format);
        shape.experts = 12;
        shape.top_k = 8;
        Experts experts = random_experts(shape, format, random);
        if (!is_gated) experts.gate = {};
        if (!is_gated) experts.activation = {ActivationKind::relu2};
        const Layer layer = backend.load(experts, {.layout = layout});
        for (const int tokens : {1, 3, 8}) {
          Workload plain(shape, tokens, random);
          Workload zoned = plain;
          layer.forward(plain.batch());
          layer.forward(Workload(shape, tokens, random).batch());  // It leaves other values in the workspace.
          layer.expect(zoned.expert_ids);
          layer.forward(zoned.batch());
          ASSERT_TRUE(same_bits(zoned.output, plain.output)) << machine << ", " << tokens;
        }
        EXPECT_EQ(layer.counters().look_ahead_calls, 3);
      }
    }
  }
}

// Leaving workers out would be an easy way to even shares.
TEST(Schedule, RealLayersUseEveryWorkerFromAFewTokensOn) {
  Random random(2);
  for (const Shape shape : kRealShapes) {
    for (const int tokens : {1, 4, 32, 1024}) {
      for (const auto& phase :
           moe::plan_call(outline_for(shape, {96, 96}), random_ids(shape, tokens, random), shape.top_k)) {
        if (!moe::has_products(phase.kind)) continue;
        EXPECT_GE(phase.runs, tokens == 1 ? 128 : 192) << shape.hidden << " with " << tokens;
      }
    }
  }
}

TEST(Schedule, ASmallCallUsesFewerWorkersAndHasTwoPhases) {
  const Shape shape{2560, 640, 512, 1};
  const std::array ids = {3, 14, 15, 92, 65, 35, 89, 79};
  const moe::Outline outline = outline_for(shape, {96, 96});
  for (int tokens = 1; tokens <= 8; ++tokens) {
    const auto phases = moe::plan_call(outline, std::span(ids).first(tokens), 1);
    ASSERT_EQ(phases.size(), 2);
    EXPECT_GE(phases[0].runs, 20 * tokens);
    EXPECT_LE(phases[0].runs, 50 * tokens);
  }
  EXPECT_EQ(moe::plan_call(outline, std::vector{-1, -1}, 2).size(), 1);
}

TEST(Schedule, PiecesStayTallAndLocalOn192Workers) {
  Random random(4);
  for (const Shape shape : kRealShapes) {
    const moe::Outline outline = outline_for(shape, {96, 96});
    for (const moe::PhaseKind kind : {moe::PhaseKind::gate_up, moe::PhaseKind::down}) {
      double all = 0;
      double tall = 0;
      double local = 0;
      for_each_piece(kind, outline, random_ids(shape, 1024, random), shape.top_k,
                     [&](const moe::Piece& piece, int run, const moe::Cut&) {
                       const double products = piece.rows.count * piece.group.count;
                       all += products;
                       tall += piece.rows.count >= 64 ? products : 0;
                       local += piece.partition == run / 96 ? products : 0;
                     });
      EXPECT_GE(tall / all, 0.9) << shape.hidden;
      EXPECT_GE(local / all, 0.98) << shape.hidden;
    }
  }
}

TEST(Schedule, ALongPromptOver512ExpertsReadsEachWeightAtMostTwice) {
  const Shape shape = kRealShapes[3];
  Random random(5);
  const std::vector<std::int32_t> ids = random_ids(shape, 8192, random);
  for (const Format format : {Format::q4_0, Format::bf16}) {
    for (const std::vector<int>& workers : {std::vector{2}, {8}, {32}, {48, 48}, {96, 96}}) {
      double weights = 0;
      for (const auto& phase : moe::plan_call(outline_for(shape, workers, format), ids, shape.top_k)) {
        weights += total_of(phase).weights;
      }
      EXPECT_LE(weights, 2 * 3.0 * shape.hidden * shape.intermediate * shape.experts) << workers[0];
    }
  }
}

// The sizes are those of the test above, but the experts share their weights and stay in place.
TEST(Schedule, TheWorkspaceKeepsToItsLimit) {
  Random random(6);
  for (const Format format : {Format::q4_0, Format::bf16}) {
    const Experts experts = random_experts({2560, 640, 1, 1}, format, random);
    for (const int threads : {2, 192}) {
      for (const std::size_t limit : {std::size_t{0}, std::size_t{250} << 20}) {
        Backend backend({.threads = threads, .workspace_limit = limit});
        const Layer layer = backend.load(
            experts, {.kernels = Kernels::builtin, .layout = Layout::in_place, .expert_map = std::vector(512, 0)});
        EXPECT_EQ(count_mentions(backend.info().warnings, "workspace"), 0);
        EXPECT_LE(backend.workspace_bytes(), limit != 0 ? limit : 1'000'000'000) << threads;
        EXPECT_GE(backend.workspace_bytes(), limit / 2) << threads;
      }
    }
  }
}

TEST(Schedule, ALimitThatCannotBeKeptIsReported) {
  Random random(6);
  Backend backend({.workspace_limit = 1});
  const Layer layer = backend.load(random_experts({64, 64, 2, 1}, Format::q8_0, random));
  EXPECT_EQ(count_mentions(backend.info().warnings, "workspace limit is too small"), 1);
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
      total += total_of(phase);
    }
    const double expert_weights = 3.0 * shape.hidden * shape.intermediate;
    ASSERT_DOUBLE_EQ(total.operations, 2 * expert_weights * tokens * shape.top_k) << trial;
    if (tokens > 1) continue;
    ASSERT_DOUBLE_EQ(total.weights, expert_weights * shape.top_k) << trial;
  }
}

TEST(Schedule, RowsThatCannotMoveAreDealtOnceAndToTheirOwnNode) {
  Random random(8);
  for (int trial = 0; trial < 100; ++trial) {
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const Shape shape{32 * up_to(100), 32 * up_to(40), 16, up_to(8)};
    const std::vector workers = {up_to(48), up_to(48)};
    moe::Outline outline = outline_for(shape, workers);
    for (moe::MatrixOutline* matrix : {&outline.first, &outline.down}) {
      const int edge = trial % 3 == 0 ? trial % 2 * matrix->rows : 32 * up_to(matrix->rows / 32);
      matrix->split = {{0, edge}, {edge, matrix->rows - edge}};
      matrix->holders = workers;
    }
    const std::vector<std::int32_t> ids = random_ids(shape, up_to(trial % 2 == 0 ? 300 : 4), random);
    for (const moe::PhaseKind kind : {moe::PhaseKind::gate_up, moe::PhaseKind::down}) {
      int products = 0;
      for_each_piece(kind, outline, ids, shape.top_k, [&](const moe::Piece& piece, int run, const moe::Cut&) {
        products += (piece.fragment ? piece.rows.count / 4 : piece.rows.count) * piece.group.count;
        EXPECT_EQ(piece.partition, run < workers[0] ? 0 : 1) << trial;
      });
      EXPECT_EQ(products, std::ssize(ids) * (kind == moe::PhaseKind::down ? shape.hidden : shape.intermediate));
    }
  }
}

TEST(Schedule, FragmentsKeepToTheirMemoryAndMeetOnlyTheirOwn) {
  Random random(7);
  int fragments = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const Shape shape{32 * up_to(200), 32 * up_to(40), up_to(8), 1};
    const moe::Outline outline = outline_for(shape, {up_to(96), up_to(96)});
    const int tokens = up_to(80);
    std::map<int, std::pair<int, int>> slice_of_meeting;
    for_each_piece(moe::PhaseKind::gate_up, outline, random_ids(shape, tokens, random), 1,
                   [&](const moe::Piece& piece, int, const moe::Cut&) {
                     if (!piece.fragment) return;
                     ++fragments;
                     const std::pair slice(piece.rows.first, piece.group.first);
                     EXPECT_EQ(slice_of_meeting.emplace(piece.meeting, slice).first->second, slice);
                     EXPECT_LT(piece.meeting, moe::kMeetingsPerWorker * outline.workers);
                     EXPECT_LE(2 * sizeof(float) * shape.intermediate * tokens,
                               moe::kFragmentBytesPerWorker * outline.workers);
                   });
  }
  EXPECT_GT(fragments, 1000);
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
    runtime::Phase phase;
    for (const auto& planned : moe::plan_call(layer.computation().outline, work.expert_ids, shape.top_k)) {
      ASSERT_TRUE(job.next_phase(phase));
      EXPECT_EQ(job.phase_kind(), planned.kind);
      EXPECT_EQ(phase.runs, planned.runs);
      EXPECT_EQ(phase.run_length, planned.run_length);
      for (int tile = 0; tile < phase.tiles(); ++tile) job.run_tile({tile});
    }
    EXPECT_FALSE(job.next_phase(phase));
    EXPECT_NE(work.output.back(), 0);
  }
}

// One worker keeps whole bands. Many get fragments, smaller groups and shared bands, and a small workspace more chunks.
TEST(Schedule, EveryCutGivesTheSameBits) {
  const Shape shape{2080, 288, 7, 3};
  Random random(2);
  Experts experts = random_experts(shape, Format::q4_0, random);
  const std::vector<float> bias(std::size_t{1} * shape.experts * shape.intermediate, 0.25F);
  experts.up.bias = bias;
  Backend alone({.threads = 1});
  std::array others = {Backend({.threads = 2}), Backend({.threads = 3, .workspace_limit = 1}),
                       Backend({.threads = 19, .topology = "pack:2 [numa] core:10 pu:1"}),
                       Backend({.topology = "pack:12 [numa] core:4 pu:1"})};
  for (const bool gated : {true, false}) {
    if (!gated) std::tie(experts.gate, experts.activation) = std::pair(Projection{}, Activation{ActivationKind::relu2});
    experts.router_weight_on_input = !gated;
    const Layer whole = alone.load(experts, {.kernels = Kernels::builtin});
    std::vector<Layer> cuts;
    for (Backend& backend : others) cuts.push_back(backend.load(experts, {.kernels = Kernels::builtin}));
    for (const int tokens : {1, 5, 8, 9, 30, gated ? 300 : 100}) {
      Workload work(shape, tokens, random);
      work.expert_ids = skewed_ids(shape, tokens, 1, 0.2, random);
      whole.forward(work.batch());
      const std::vector<float> expected = work.output;
      for (const Layer& cut : cuts) {
        std::ranges::fill(work.output, NAN);
        cut.forward(work.batch());
        EXPECT_TRUE(same_bits(work.output, expected)) << tokens << " tokens, backend " << &cut - cuts.data();
      }
    }
  }
}

}  // namespace
}  // namespace hostmoe::test
