// How layers hold their weights: layouts, quantizing, absent experts, and getting the bytes back.
#include <cmath>
#include <numeric>
#include <thread>

#include "fixtures/reference.hpp"
#include "kernels/registry.hpp"
#include "tests/support/common.hpp"
#include "tests/support/guarded.hpp"

namespace hostmoe::test {
namespace {

std::vector<float> output_of(const Layer& layer, Workload work, const std::uint8_t* skipped = nullptr) {
  Batch batch = work.batch();
  batch.skipped_experts = skipped;
  layer.forward(batch);
  return work.output;
}

class HoldingTest : public testing::TestWithParam<Format> {
 protected:
  Random random{11};
  const Shape shape = odd_shape(GetParam());
  const Experts experts = random_experts(shape, GetParam(), random);
  Backend backend{{.topology = kThreeNodes}};
};

TEST_P(HoldingTest, EveryLayoutGivesTheSameBits) {
  for (const bool precise : {false, true}) {
    const auto load = [&](Layout layout) { return backend.load(experts, {precise, Kernels::builtin, layout}); };
    const std::array layers = {load(Layout::packed), load(Layout::in_place), load(Layout::widened)};
    for (const int tokens : {1, 40}) {
      const Workload work(shape, tokens, random);
      EXPECT_TRUE(same_bits(output_of(layers[1], work), output_of(layers[0], work)));
      EXPECT_TRUE(same_bits(output_of(layers[2], work), output_of(layers[0], work)));
    }
    const kernels::FormatInfo& info = kernels::format_info(GetParam());
    EXPECT_LT(layers[1].weight_bytes(), layers[0].weight_bytes() / 10);
    EXPECT_EQ(layers[2].weight_bytes() > layers[0].weight_bytes(), info.wide_index != info.index);
  }
  Workload work(shape, 3, random);
  backend.load(experts, {.precise = true, .kernels = Kernels::onednn, .layout = Layout::in_place})
      .forward(work.batch());
  EXPECT_LE(work.error(experts), 1e-5);
}

TEST_P(HoldingTest, AMapRenumbersTheExperts) {
  Experts scaled = experts;
  std::vector<float> values(static_cast<std::size_t>(shape.experts) * shape.hidden);
  std::iota(values.begin(), values.end(), 1.0F);
  scaled.up.scales = std::span(values).first(shape.experts);
  scaled.down.scales = scaled.down.bias = values;
  std::vector<int> map(shape.experts + 2);
  for (int i = 0; i < std::ssize(map); ++i) map[i] = (2 * shape.experts - 1 - i) % shape.experts;

  Workload work({shape.hidden, shape.intermediate, shape.experts + 2, shape.top_k}, 20, random);
  Workload unmapped = work;
  for (std::int32_t& id : unmapped.expert_ids) id = id == shape.experts ? -1 : map[id];
  const std::vector<float> output = output_of(backend.load(scaled, {.kernels = Kernels::builtin}), unmapped);
  const std::vector<double> expected(output.begin(), output.end());
  for (const Layout layout : {Layout::packed, Layout::in_place}) {
    const Layer layer = backend.load(
        scaled, {.kernels = Kernels::builtin, .layout = layout, .expert_map = map, .left_out = {shape.experts}});
    EXPECT_EQ(layer.expert_count(), shape.experts + 2);
    EXPECT_LE(fixtures::relative_error(output_of(layer, work), expected), 1e-6);  // the experts add up in another order
  }
  EXPECT_THROW((void)backend.load(experts, {.expert_map = {shape.experts}}), Error);
  EXPECT_THROW((void)backend.load(experts, {.expert_map = {0}, .left_out = {1}}), Error);
}

TEST_P(HoldingTest, AnExpertComesBackAsItWent) {
  constexpr int kExpert = 3;
  const auto share = [&](auto all) {
    return all.subspan(all.size() / shape.experts * kExpert, all.size() / shape.experts);
  };
  for (const Layout layout : {Layout::packed, Layout::in_place, Layout::widened}) {
    const Experts back = backend.load(experts, {.layout = layout, .left_out = {1}}).unpack(kExpert);
    for (const auto member : {&Experts::gate, &Experts::up, &Experts::down}) {
      EXPECT_EQ((back.*member).format, GetParam());
      EXPECT_TRUE(std::ranges::equal((back.*member).data, share((experts.*member).data)));
      EXPECT_TRUE(std::ranges::equal((back.*member).scales, share((experts.*member).scales)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, HoldingTest, testing::ValuesIn(all_formats().begin(), all_formats().end()),
                         testing::PrintToStringParamName());

class LoadTest : public testing::Test {
 protected:
  static constexpr Shape kShape{256, 256, 6, 3};
  Random random{12};
  Experts experts = random_experts(kShape, Format::bf16, random);
  Backend backend{{.topology = kThreeNodes}};
  Workload work{kShape, 20, random};

  [[nodiscard]] Workload without(std::initializer_list<int> dropped) const {
    Workload copy = work;
    for (const int expert : dropped) std::ranges::replace(copy.expert_ids, expert, -1);
    return copy;
  }
};

TEST_F(LoadTest, ExpertsLeftOutAreNeverReadAndAddNothing) {
  const Layer whole = backend.load(experts, {.kernels = Kernels::builtin});
  const std::size_t matrix = experts.up.data.size() / kShape.experts;
  const Guarded<std::byte> shorter(matrix * (kShape.experts - 1));  // the last expert would lie on the guard page
  std::ranges::copy(experts.up.data.first(shorter.span().size()), shorter.data());
  experts.up.data = {shorter.data(), experts.up.data.size()};
  for (const Layout layout : {Layout::packed, Layout::in_place}) {
    const Layer part = backend.load(experts, {.kernels = Kernels::builtin, .layout = layout, .left_out = {5, 0, 2, 5}});
    EXPECT_TRUE(same_bits(output_of(part, work), output_of(whole, without({0, 2, 5}))));
    EXPECT_EQ(part.weight_bytes(), layout == Layout::packed ? whole.weight_bytes() / 2 : 0);
    EXPECT_TRUE(fails_with([&] { (void)part.unpack(2); }, {"left out"}));
    EXPECT_TRUE(fails_with([&] { (void)part.unpack(6); }, {"no expert 6"}));
  }
  const Layer none = backend.load(experts, {.left_out = {0, 1, 2, 3, 4, 5}});
  EXPECT_EQ(output_of(none, work), std::vector<float>(work.output.size()));
}

TEST_F(LoadTest, AMaskHoldsForOneCall) {
  const Layer layer = backend.load(experts, {.left_out = {0}});
  const std::array<std::uint8_t, 6> mask = {0, 1, 0, 0, 255, 0};
  EXPECT_TRUE(same_bits(output_of(layer, work, mask.data()), output_of(layer, without({1, 4}))));
  EXPECT_FALSE(same_bits(output_of(layer, work), output_of(layer, without({1, 4}))));
}

TEST_F(LoadTest, HitsCountEverySlotThatNamesAnExpert) {
  const Layer layer = backend.load(experts, {.left_out = {0}});
  Workload many(kShape, 1100, random);
  many.expert_ids[0] = -1;
  many.expert_ids[1] = kShape.experts;
  const std::array<std::uint8_t, 6> mask = {0, 1, 1, 1, 1, 0};
  std::vector<std::uint64_t> expected(kShape.experts);
  for (int call = 0; call < 2; ++call) {
    EXPECT_EQ(layer.expert_hits(), expected);
    output_of(layer, many, mask.data());
    for (const int expert : std::span(many.expert_ids).subspan(2)) ++expected[expert];
  }
  EXPECT_EQ(layer.expert_hits(), expected);
}

// Three matrices in a row, each off by up to 0.9% at 8 bits (a block's largest is up to 4 sigma) and 10% at 4.
TEST_F(LoadTest, FloatWeightsAreQuantizedOnRequest) {
  for (const Format format : {Format::f32, Format::f16, Format::bf16, Format::fp8, Format::mxfp8}) {
    const Shape shape = odd_shape(format);
    const Experts floats = random_experts(shape, format, random);
    Workload call(shape, 20, random);
    for (const int bits : {8, 4}) {
      backend.load(floats, {.precise = true, .quantize_bits = bits}).forward(call.batch());
      EXPECT_LE(call.error(floats), bits == 8 ? 0.016 : 0.18) << format_name(format);
      EXPECT_GE(call.error(floats), bits == 8 ? 0.002 : 0.04) << format_name(format);
    }
  }
  EXPECT_EQ(backend.load(experts, {.quantize_bits = 8}).unpack(0).up.format, Format::q8_0);
  EXPECT_LT(backend.load(experts, {.quantize_bits = 4}).weight_bytes(), backend.load(experts).weight_bytes() * 0.3);
  EXPECT_EQ(backend.load(random_experts(kShape, Format::q6_k, random), {.quantize_bits = 4}).unpack(0).up.format,
            Format::q6_k);
}

TEST_F(LoadTest, EveryInstructionSetQuantizesAlike) {
  for (const int bits : {8, 4}) {
    const Experts usual = backend.load(experts, {.quantize_bits = bits}).unpack(1);
    const Experts portable = Backend({.isa = "portable"}).load(experts, {.quantize_bits = bits}).unpack(1);
    EXPECT_TRUE(std::ranges::equal(usual.down.data, portable.down.data));
  }
}

TEST_F(LoadTest, QuantizingKeepsZerosAndNaN) {
  std::vector<float> weights(32, 0.0F);
  const Projection row{Format::f32, std::as_bytes(std::span(weights))};
  const Experts tiny{.count = 1, .hidden_size = 32, .intermediate_size = 1, .gate = row, .up = row, .down = row};
  const Workload call({32, 1, 1, 1}, 1, random);
  for (const int bits : {8, 4}) {
    weights[3] = 0;
    EXPECT_EQ(output_of(backend.load(tiny, {.quantize_bits = bits}), call), std::vector<float>(32));
    weights[3] = NAN;
    EXPECT_TRUE(std::isnan(output_of(backend.load(tiny, {.quantize_bits = bits}), call)[3]));
  }
}

TEST_F(LoadTest, AnUnpackedExpertComputesTheSame) {
  std::vector<float> bias(std::size_t{6} * 256);
  std::iota(bias.begin(), bias.end(), 0.0F);
  experts.down.bias = bias;
  experts.activation = {ActivationKind::geglu};
  const Layer layer = backend.load(experts);
  Workload call({256, 256, 1, 1}, 2, random);
  const std::vector<float> alone = output_of(backend.load(layer.unpack(4)), call);
  std::ranges::fill(call.expert_ids, 4);
  EXPECT_TRUE(same_bits(alone, output_of(layer, call)));
}

TEST_F(LoadTest, InPlaceKeepsTheOwnerAndPackedDoesNot) {
  const Layer packed = backend.load(experts, {.kernels = Kernels::builtin});
  EXPECT_EQ(experts.owner.use_count(), 1);
  const Layer in_place = backend.load(experts, {.kernels = Kernels::builtin, .layout = Layout::in_place});
  experts = {};
  EXPECT_TRUE(same_bits(output_of(in_place, work), output_of(packed, work)));
}

TEST_F(LoadTest, ProgressComesOnTheLoadingThreadAndCanEndTheLoad) {
  const std::vector<std::byte> zeros(std::size_t{9} << 22);
  const Projection matrices{Format::f32, zeros};
  const Experts large{9, 1024, 1024, matrices, matrices, matrices};
  Backend single({.threads = 1});
  std::vector<int> steps;
  const auto note = [&, loader = std::this_thread::get_id()](int done, int total) {
    EXPECT_EQ(std::this_thread::get_id(), loader);
    EXPECT_EQ(total, 8);
    steps.push_back(done);
  };
  (void)single.load(large, {.left_out = {4}, .progress = note});
  (void)single.load(large, {.layout = Layout::in_place, .progress = note});
  EXPECT_GT(steps.size(), 1U);
  EXPECT_TRUE(std::ranges::is_sorted(steps));
  EXPECT_EQ(steps.back(), 8);
  EXPECT_THROW((void)single.load(large, {.progress = [](int, int) { throw std::logic_error("stop"); }}),
               std::logic_error);
  single.load(experts, {.precise = true}).forward(work.batch());
  EXPECT_LE(work.error(experts), 1e-5);
}

TEST_F(LoadTest, BadOptionsAreRefusedUnderTheExpertsName) {
  experts.name = "my model";
  const auto refuses = [&](const LayerOptions& options, std::string_view cause) {
    return fails_with([&] { (void)backend.load(experts, options); }, {"my model: ", cause});
  };
  EXPECT_TRUE(refuses({.quantize_bits = 5}, "8 or 4 bits"));
  EXPECT_TRUE(refuses({.layout = Layout::in_place, .quantize_bits = 8}, "in place"));
  EXPECT_TRUE(refuses({.layout = static_cast<Layout>(4)}, "layout"));
  EXPECT_TRUE(refuses({.left_out = {6}}, "not 6"));
  EXPECT_TRUE(refuses({.left_out = {-1}}, "not -1"));
}

}  // namespace
}  // namespace hostmoe::test
