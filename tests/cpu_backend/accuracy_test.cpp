// Whole layers against the double-precision reference, and against themselves on other machines.
#include <cmath>
#include <deque>

#include "fixtures/reference.hpp"
#include "kernels/registry.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

class AccuracyTest : public testing::TestWithParam<FormatAndIsa> {
 protected:
  const Format format = std::get<0>(GetParam());
  const std::string isa = std::get<1>(GetParam());
  Random random{3};
  const Shape shape = odd_shape(format);
  const Experts experts = random_experts(shape, format, random);

  const double default_limit = error_limit(format, isa);

  double error_of(Workload& work, const LayerOptions& options) {
    Backend backend({.isa = isa});
    backend.load(experts, options).forward(work.batch());
    return work.error(experts);
  }
};

TEST_P(AccuracyTest, EveryChoiceOfKernelsMatchesTheReference) {
  Backend backend({.isa = isa});
  for (const int tokens : {3, 40}) {
    Workload work(shape, tokens, random);
    const auto error_with = [&, expected = work.expected(experts)](const LayerOptions& options) {
      std::ranges::fill(work.output, NAN);
      backend.load(experts, options).forward(work.batch());
      return fixtures::relative_error(work.output, expected);
    };
    EXPECT_LE(error_with({}), default_limit);
    EXPECT_LE(error_with({.precise = true}), kPreciseLimit);
    EXPECT_LE(error_with({.precise = true, .kernels = Kernels::builtin}), kPreciseLimit);
    EXPECT_LE(error_with({.precise = true, .kernels = Kernels::onednn}), kPreciseLimit);
    EXPECT_LE(error_with({.kernels = Kernels::onednn}), has_bf16(isa) ? default_limit : kPreciseLimit);
  }
}

TEST_P(AccuracyTest, ActivationsScalesAndBiasesAreIndependentOfTheFormat) {
  using enum ActivationKind;
  std::vector<float> values(static_cast<std::size_t>(shape.experts) * shape.hidden + 8);
  for (float& value : values) value = std::uniform_real_distribution(-1.0F, 1.0F)(random);
  const std::array scales = {0.5F, -1.0F, 2.0F, 1.0F, 1.5F};
  Backend backend({.isa = isa, .topology = "pack:3 [numa] core:1 pu:1"});
  Experts varied = experts;
  std::deque<std::vector<float>> all_scales;
  for (std::size_t offset = 0; Projection * projection : {&varied.gate, &varied.up, &varied.down}) {
    const int rows = projection == &varied.down ? shape.hidden : shape.intermediate;
    projection->bias = std::span(values).subspan(++offset, static_cast<std::size_t>(shape.experts) * rows);
    std::vector<float>& own = all_scales.emplace_back(projection->scales.begin(), projection->scales.end());
    if (own.empty()) own.assign(shape.experts, 1);
    for (std::size_t i = 0; i < own.size(); ++i) own[i] *= scales[i * shape.experts / own.size()];
    projection->scales = own;
  }
  for (const Activation activation : {Activation{swiglu, 1},
                                      {swiglu_capped, 1},
                                      {swiglu_oai},
                                      {geglu},
                                      {situ, 2, 1},
                                      {reglu},
                                      {geglu_erf},
                                      {relu2},
                                      {silu},
                                      {relu},
                                      {gelu},
                                      {gelu_erf}}) {
    SCOPED_TRACE(static_cast<int>(activation.kind));
    varied.activation = activation;
    varied.router_weight_on_input = !varied.router_weight_on_input;
    if (!activation.gated()) varied.gate = {};
    Workload work(shape, 4, random);
    for (const bool precise : {false, true}) {
      backend.load(varied, {.precise = precise}).forward(work.batch());
      EXPECT_LE(work.error(varied, 3), precise ? kPreciseLimit : default_limit);
    }
  }
}

TEST_P(AccuracyTest, LargeActivationsStayFiniteAndAccurate) {
  Workload work(shape, 6, random);
  for (int token = 0; token < 3; ++token) std::fill_n(&work.hidden_states[token * shape.hidden + 32], 32, 3000.0F);
  // One value decides the output, so its roundings to bf16 do not average out: in gate, in up and in down.
  const bool in_bf16 = kernels::format_info(format).is_float && default_limit > kPreciseLimit;
  const double limit = in_bf16 ? 3 * 0x1p-8 : default_limit;
  EXPECT_LE(error_of(work, {}), limit);
  for (int token = 0; token < 6; ++token) work.hidden_states[token * shape.hidden + 5 + token] = 1e6F;
  EXPECT_LE(error_of(work, {}), limit);
  EXPECT_LE(error_of(work, {.precise = true}), kPreciseLimit);
  std::ranges::fill(work.hidden_states, 0.0F);
  EXPECT_EQ(error_of(work, {}), 0);
}

TEST_P(AccuracyTest, BitsAreTheSameForAnyThreadsAndNodes) {
  Workload work(shape, 23, random);
  for (const bool precise : {false, true}) {
    const auto output_of = [&](int threads, const std::string& topology) {
      Backend backend({.threads = threads, .isa = isa, .topology = topology});
      std::ranges::fill(work.output, NAN);
      backend.load(experts, {.precise = precise, .kernels = Kernels::builtin}).forward(work.batch());
      return work.output;
    };
    const std::vector<float> expected = output_of(1, "");
    ASSERT_LE(work.error(experts), default_limit);
    for (const int threads : {2, 3, 7, 48}) EXPECT_TRUE(same_bits(output_of(threads, ""), expected)) << threads;
    for (const int nodes : {2, 3, 6, 12}) {
      const std::string topology = "pack:" + std::to_string(nodes) + " [numa] core:2 pu:1";
      EXPECT_TRUE(same_bits(output_of(nodes + 1, topology), expected)) << topology;
    }
  }
}

TEST_P(AccuracyTest, EachProjectionMayHaveItsOwnFormat) {
  const Shape common{256, 256, 3, 2};
  Backend backend({.isa = isa});
  Workload work(common, 9, random);
  for (const fixtures::Formats formats :
       {fixtures::Formats{format, Format::q4_k, Format::bf16}, fixtures::Formats{Format::f16, format, Format::q6_k},
        fixtures::Formats{Format::q8_0, Format::mxfp4, format}}) {
    const Experts mixed = fixtures::random_experts(common, formats, random);
    backend.load(mixed).forward(work.batch());
    EXPECT_LE(work.error(mixed), 0.018);
  }
}

INSTANTIATE_TEST_SUITE_P(, AccuracyTest, each_format_and_isa(), name_format_and_isa);

// Under one scale for the whole row, as oneDNN's int8 has it, the outlier would erase all the other inputs.
TEST(Accuracy, AnOutlierThatNoWeightReadsCostsOnlyItsSlice) {
  Random random(5);
  const Shape shape{2048, 64, 1, 1};
  Experts experts = random_experts(shape, Format::int8, random);
  std::vector<std::byte> blind(experts.up.data.begin(), experts.up.data.end());
  for (int row = 0; row < shape.intermediate; ++row) std::fill_n(&blind[row * shape.hidden], 32, std::byte{0});
  experts.gate.data = experts.up.data = blind;
  Workload work(shape, 20, random);
  work.hidden_states[7 * shape.hidden] = 1e6F;
  for (const std::string& isa : usable_isas()) {
    Backend backend({.isa = isa});
    for (const Kernels kernels : {Kernels::automatic, Kernels::onednn}) {
      backend.load(experts, {.kernels = kernels}).forward(work.batch());
      EXPECT_LE(work.error(experts), 0.018) << isa;
    }
  }
}

TEST(Accuracy, NanStaysInItsTokenThroughOneDnn) {
  Random random(6);
  const Shape shape{256, 256, 1, 1};
  Backend backend;
  for (const Format format : {Format::f32, Format::bf16, Format::int8, Format::q4_k}) {
    Workload work(shape, 3, random);
    work.hidden_states[shape.hidden + 77] = NAN;
    backend.load(random_experts(shape, format, random), {.kernels = Kernels::onednn}).forward(work.batch());
    for (int i = 0; i < 3 * shape.hidden; ++i)
      ASSERT_EQ(std::isnan(work.output[i]), i / shape.hidden == 1) << format_name(format);
  }
}

TEST(Accuracy, TinyLayersAfterALargeOneSeeNothingOfIt) {
  Random random(4);
  Backend backend;
  const Shape large{200, 100, 2, 2};
  const Layer poisoner = backend.load(random_experts(large, Format::f32, random));
  Workload poison(large, 70, random);
  std::ranges::fill(poison.hidden_states, NAN);
  for (const Kernels kernels : {Kernels::builtin, Kernels::onednn}) {
    for (const Shape shape : {Shape{1, 1, 1, 1}, Shape{17, 33, 2, 1}, Shape{1025, 3, 3, 3}}) {
      const Experts experts = random_experts(shape, Format::bf16, random);
      const Layer layer = backend.load(experts, {.precise = true, .kernels = kernels});
      Workload work(shape, 5, random);
      poisoner.forward(poison.batch());
      layer.forward(work.batch());
      EXPECT_LE(work.error(experts), kPreciseLimit) << shape.hidden;
      poisoner.forward(poison.batch());
      backend.load(experts, {.kernels = kernels}).forward(work.batch());
      EXPECT_LE(work.error(experts), 0.02) << shape.hidden;  // so few roundings to bf16 do not average out
    }
  }
}

}  // namespace
}  // namespace hostmoe::test
