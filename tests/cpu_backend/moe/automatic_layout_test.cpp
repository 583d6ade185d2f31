// The automatic layout in real loads. Where speeds matter they are stated, since the machine's own may give any plan.
#include "cpu_backend/moe/layout/decision.hpp"
#include "cpu_backend/moe/layout/ledger.hpp"
#include "cpu_backend/plugin_support.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

// No machine has the memory for so many layers of this shape.
constexpr int kCountlessLayers = 2'000'000'000;
constexpr Shape kAutomaticShape{512, 256, 4, 2};

class AutomaticLayout : public testing::Test {
 protected:
  AutomaticLayout() {
    GgufBuilder builder;
    builder.add_layer(0, arrays_);
    builder.add_layer(1, better_);
    builder.write(file_.path());
  }

  [[nodiscard]] Experts stored(int layer) const { return Checkpoint::open(file_.path()).experts(layer); }

  std::vector<float> output_of(const Layer& layer) {
    layer.forward(work_.batch());
    return work_.output;
  }

  // Widening halves the time of IQ2_XS here, and saves more on IQ3_S.
  static moe::LayoutDecision decide(const Experts& experts, double budget, const LayerOptions& options = {},
                                    int ranks = 1) {
    const auto arithmetic = [](Format format, Layout layout) {
      return layout == Layout::widened ? 1.0 : format == Format::iq3_s ? 5.0 : 2.0;
    };
    return moe::decide_layout(moe::projections_of(experts), options,
                              {{[] { return 1e9; }, arithmetic}, {.budget = budget, .ranks = ranks}});
  }

  static std::ptrdiff_t widened_in(const moe::LayoutDecision& decision) {
    return std::ranges::count(decision.projections, true, &moe::GivenProjection::is_widened);
  }

  Random random_{1};
  const Experts arrays_ =
      fixtures::random_experts(kAutomaticShape, {Format::iq2_xs, Format::iq2_xs, Format::q4_k}, random_);
  const Experts better_ = random_experts(kAutomaticShape, Format::iq3_s, random_);
  Workload work_{kAutomaticShape, 3, random_};
  const TemporaryFile file_{"automatic.gguf"};
  std::vector<std::string> warnings_;
  Backend backend_{{.log = [this](std::string_view warning) { warnings_.emplace_back(warning); }}};
};

TEST_F(AutomaticLayout, IsTheDefaultAndGivesThePackedBits) {
  EXPECT_EQ(LayerOptions{}.layout, Layout::automatic);
  const Layer packed = backend_.load(arrays_, {.kernels = Kernels::builtin, .layout = Layout::packed});
  const Layer chosen = backend_.load(arrays_, {.kernels = Kernels::builtin});
  EXPECT_TRUE(same_bits(output_of(chosen), output_of(packed)));
  EXPECT_EQ(packed.layout(), Layout::packed);
  EXPECT_EQ(chosen.weight_bytes(), packed.weight_bytes() + chosen.extra_bytes());
  EXPECT_EQ(chosen.layout(), chosen.extra_bytes() > 0 ? Layout::widened : Layout::packed);
}

TEST_F(AutomaticLayout, GivesWayToANamedLayoutAndToABudget) {
  Backend thrifty({.layout_budget = 0});
  EXPECT_EQ(thrifty.load(arrays_).layout(), Layout::packed);
  const Layer widened = thrifty.load(arrays_, {.layout = Layout::widened});
  EXPECT_EQ(widened.layout(), Layout::widened);
  EXPECT_EQ(widened.extra_bytes(), 2 * 4 * 512 * (106 - 74));
  EXPECT_EQ(thrifty.load(stored(0), {.layout = Layout::packed, .model_layers = kCountlessLayers}).layout(),
            Layout::packed);
}

TEST_F(AutomaticLayout, ComputesACheckpointThatDoesNotFitInPlaceAndSaysSo) {
  const LayerOptions options{.kernels = Kernels::builtin, .model_layers = kCountlessLayers};
  warnings_.clear();
  const Layer layer = backend_.load(stored(0), options);
  EXPECT_EQ(layer.layout(), Layout::in_place);
  EXPECT_EQ(layer.weight_bytes(), 0U);
  ASSERT_EQ(warnings_.size(), 1U);
  EXPECT_NE(warnings_.front().find("computed in place"), std::string::npos);
  EXPECT_TRUE(same_bits(output_of(layer), output_of(backend_.load(arrays_, options))));
}

TEST_F(AutomaticLayout, CopiesWhatMustBeCopiedAndWidensNothingOfAModelThatDoesNotFit) {
  const LayerOptions cases[] = {{.quantize_bits = 8, .model_layers = kCountlessLayers},
                                {.check_memory = false, .model_layers = kCountlessLayers}};
  for (const LayerOptions& options : cases) EXPECT_EQ(backend_.load(stored(0), options).layout(), Layout::packed);
  EXPECT_EQ(backend_.load(arrays_, {.model_layers = kCountlessLayers}).layout(), Layout::packed);
  const Matrices up = backend_.pack(stored(0).up, 4, 256, 512, {.model_layers = kCountlessLayers});
  EXPECT_NE(up.projection().source.store, nullptr);
  EXPECT_TRUE(fails_with([&] { (void)backend_.load(arrays_, {.model_layers = -1}); }, {"model_layers"}));
}

TEST_F(AutomaticLayout, KeepsTheBudgetForALaterLayerOfTheFileThatGainsMore) {
  constexpr double kForIq3 = 3 * 4 * 512 * (138 - 110);
  constexpr double kForOneIq2 = 4 * 512 * (106 - 74);
  const Experts first = stored(0);
  const Experts second = stored(1);
  EXPECT_EQ(widened_in(decide(first, kForIq3 + 1)), 0);
  EXPECT_EQ(widened_in(decide(first, kForIq3 + 1, {.model_layers = 1})), 2);
  const moe::LayoutDecision kept = decide(first, kForIq3 + kForOneIq2 + 1);
  EXPECT_EQ(widened_in(kept), 1);
  EXPECT_EQ(widened_in(decide(second, kForIq3 + kForOneIq2 + 1)), 3);
  EXPECT_EQ(widened_in(decide(second, kForIq3 + 1)), 1);  // The first layer has spent some of that.
}

TEST_F(AutomaticLayout, PlansASecondModelOfTheSameLengthAsAWholeOne) {
  const Layer earlier[] = {backend_.load(stored(0), {.layout = Layout::packed}),
                           backend_.load(stored(1), {.layout = Layout::packed})};
  EXPECT_EQ(widened_in(decide(stored(0), 3 * 4 * 512 * (138 - 110) + 1)), 0);
}

TEST_F(AutomaticLayout, PricesWideningForTheExpertsThatMayComeLater) {
  constexpr double kForOneMatrix = 4 * 512 * (106 - 74);
  const moe::LayoutDecision decision = decide(arrays_, kForOneMatrix + 1, {.left_out = {0, 1, 2}, .model_layers = 1});
  EXPECT_EQ(widened_in(decision), 1);
  EXPECT_EQ(moe::read_ledger(1).extra, kForOneMatrix);
  EXPECT_EQ(moe::read_ledger(1).promised, kForOneMatrix * 3 / 4);
}

TEST_F(AutomaticLayout, PricesWideningForOnlyItsOwnExpertsWhereRanksDivideThem) {
  constexpr double kForTwoHalves = 4 * 512 * (106 - 74);
  EXPECT_EQ(widened_in(decide(arrays_, kForTwoHalves + 1, {.left_out = {0, 2}, .model_layers = 1}, 2)), 2);
}

TEST_F(AutomaticLayout, CountsAsLoadedOnlyTheLayersOfTheModelThatIsNotYetWhole) {
  const LayerOptions options{.layout = Layout::packed, .model_layers = 2};
  const Layer earlier[] = {backend_.load(arrays_, options), backend_.load(arrays_, options)};
  EXPECT_TRUE(moe::read_ledger(2).loaded.empty());
  const Layer first = backend_.load(better_, options);
  EXPECT_EQ(moe::read_ledger(2).loaded, (std::map<Format, double>{{Format::iq3_s, 3 * 4 * 512 * 110}}));
}

TEST_F(AutomaticLayout, CountsThreeMatricesForEachOfACheckpointsLayers) {
  const Matrices up = backend_.pack(stored(0).up, 4, 256, 512);
  EXPECT_EQ(moe::read_ledger(6).loaded[Format::iq2_xs], 4 * 512 * 74);
}

TEST_F(AutomaticLayout, ForgetsALayerThatIsGone) {
  {
    const Layer copied = backend_.load(stored(0), {.layout = Layout::widened});
    const Layer in_place = backend_.load(stored(1), {.layout = Layout::in_place});
    const moe::Holdings holdings = moe::read_ledger(2);
    EXPECT_EQ(holdings.extra, static_cast<double>(copied.extra_bytes()));
    EXPECT_EQ(holdings.copied, static_cast<double>(copied.weight_bytes()));
    EXPECT_EQ(holdings.in_place, 3 * 4 * 512 * 110);
  }
  const moe::Holdings holdings = moe::read_ledger(2);
  EXPECT_EQ(holdings.copied + holdings.in_place + holdings.extra, 0);
}

TEST_F(AutomaticLayout, CanMeasureEveryFormatInEveryLayoutEvenFromATask) {
  const moe::Speeds speeds = detail::layout_advice_of(backend_).speeds;
  const double rate = backend_.queue().enqueue(speeds.read_rate).get();
  EXPECT_TRUE(std::isfinite(rate) && rate > 0);
  EXPECT_EQ(speeds.read_rate(), rate);
  for (const Format format : all_formats()) {
    for (const Layout layout : {Layout::in_place, Layout::packed, Layout::widened})
      EXPECT_TRUE(std::isfinite(speeds.arithmetic_seconds(format, layout))) << format_name(format);
  }
}

}  // namespace
}  // namespace hostmoe::test
