// Projections that are packed on their own: their products, and the layers that share them.
#include <cmath>

#include "fixtures/reference.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

Projection bare(Projection projection) {
  projection.scales = projection.bias = {};
  return projection;
}

std::vector<double> expected_products(const Projection& projection, const Workload& work) {
  const kernels::FormatInfo& format = kernels::format_info(projection.format);
  const auto [inputs, outputs, experts, top_k] = work.shape;
  std::vector<float> row(inputs);
  std::vector<double> products(work.expert_ids.size() * outputs);
  for (std::size_t slot = 0; slot < work.expert_ids.size(); ++slot) {
    const int expert = work.expert_ids[slot];
    for (int output = 0; expert >= 0 && expert < experts && output < outputs; ++output) {
      format.decode_row(&projection.data[(expert * outputs + output) * format.row_bytes(inputs)], inputs, row.data());
      products[slot * outputs + output] =
          std::transform_reduce(row.begin(), row.end(), &work.hidden_states[slot / top_k * inputs], 0.0);
    }
  }
  return products;
}

std::vector<float> products_of(const Matrices& matrices, Workload work) {
  std::vector<float> products(work.expert_ids.size() * work.shape.intermediate, NAN);
  Batch batch = work.batch();
  batch.router_weights = {};
  batch.output = products.data();
  matrices.multiply(batch);
  return products;
}

// With a layer's own copy of the weights, and with Matrices that are gone by the time of the call.
void expect_sharing_gives_the_same_bits(Backend& backend, const Experts& experts, Shape shape, LayerOptions options) {
  options.kernels = Kernels::builtin;
  const auto share = [&](Projection& projection, int outputs, int inputs) {
    const Projection packed = backend.pack(bare(projection), shape.experts, outputs, inputs, options).projection();
    projection = {.format = packed.format, .scales = projection.scales, .source = packed.source};
  };
  Experts shared = experts;
  share(shared.up, shape.intermediate, shape.hidden);
  share(shared.down, shape.hidden, shape.intermediate);
  const Layer partly = backend.load(shared, options);
  share(shared.gate, shape.intermediate, shape.hidden);
  const Layer wholly = backend.load(std::exchange(shared, {}), {.kernels = Kernels::builtin});
  const Layer own = backend.load(experts, options);
  EXPECT_LT(wholly.weight_bytes(), own.weight_bytes() / 10);

  Random random(3);
  for (const int tokens : {1, 40}) {
    Workload work(shape, tokens, random);
    own.forward(work.batch());
    for (const Layer* layer : {&partly, &wholly}) {
      Workload same = work;
      std::ranges::fill(same.output, NAN);
      layer->forward(same.batch());
      EXPECT_TRUE(same_bits(same.output, work.output));
    }
  }
}

class MatricesFormatTest : public testing::TestWithParam<Format> {
 protected:
  Random random{5};
  const Shape shape = odd_shape(GetParam());
  const Experts experts = random_experts(shape, GetParam(), random);
  Backend backend{{.topology = kThreeNodes}};

  Matrices pack_up(const LayerOptions& options = {}) {
    return backend.pack(bare(experts.up), shape.experts, shape.intermediate, shape.hidden, options);
  }
};

TEST_P(MatricesFormatTest, MultipliesEachSlotAndClearsUnusedOnes) {
  for (const int tokens : {2, 40}) {
    Workload work(shape, tokens, random);
    work.expert_ids[1] = -1;
    work.expert_ids[2] = shape.experts;
    const std::vector<double> expected = expected_products(experts.up, work);
    EXPECT_LE(fixtures::relative_error(products_of(pack_up({.precise = true}), work), expected), kPreciseLimit);
    EXPECT_LE(fixtures::relative_error(products_of(pack_up(), work), expected),
              error_limit(GetParam(), backend.info().isa));
  }
}

TEST_P(MatricesFormatTest, LayersShareThem) {
  expect_sharing_gives_the_same_bits(backend, experts, shape, {});
  expect_sharing_gives_the_same_bits(backend, experts, shape, {.layout = Layout::widened});
}

TEST_P(MatricesFormatTest, GiveTheirBytesBack) {
  const std::size_t matrix = row_bytes(GetParam(), shape.hidden) * shape.intermediate;
  EXPECT_TRUE(std::ranges::equal(pack_up().unpack(3), experts.up.data.subspan(3 * matrix, matrix)));
}

INSTANTIATE_TEST_SUITE_P(, MatricesFormatTest, testing::ValuesIn(all_formats().begin(), all_formats().end()),
                         testing::PrintToStringParamName());

TEST(Matrices, TakeBatchesOfSeveralChunks) {
  Random random(6);
  Backend backend;
  for (const auto& [top_k, tokens] : {std::pair{1, 9000}, std::pair{3, 6000}}) {
    const Shape shape{40, 21, 4, top_k};
    const Experts experts = random_experts(shape, Format::f32, random);
    Workload work(shape, tokens, random);
    for (std::size_t slot = 0; slot < work.expert_ids.size(); slot += 7) work.expert_ids[slot] = -1;
    const Matrices matrices = backend.pack(experts.up, 4, 21, 40);
    EXPECT_LE(fixtures::relative_error(products_of(matrices, work), expected_products(experts.up, work)),
              kPreciseLimit);
  }
}

// Matrices come in slices of 32 rows, and a layer's own down in panels of 16.
TEST(Matrices, ServeAsDownWhenTheyEndInPadding) {
  Random random(7);
  for (const char* topology : {"core:1 pu:1", "pack:4 [numa] core:3 pu:1"}) {
    Backend backend({.topology = topology});
    for (const int hidden : {5, 33, 48, 130}) {
      const Shape shape{hidden, 256, 9, 4};
      expect_sharing_gives_the_same_bits(backend, random_experts(shape, Format::f32, random), shape, {});
    }
  }
}

TEST(Matrices, CanSupplyTheExpertsThatALayerLeftOut) {
  constexpr Shape kOdd{80, 96, 4, 2};
  Random random(8);
  const Experts experts = random_experts(kOdd, Format::bf16, random);
  Backend backend({.threads = 2});
  Experts packed = experts;
  packed.down = backend.pack(experts.down, kOdd.experts, kOdd.hidden, kOdd.intermediate).projection();
  for (const int bits : {0, 8}) {
    Layer layer = backend.load(experts, {.quantize_bits = bits, .left_out = {1, 3}});
    layer.load_experts(packed, std::array{3, 1});
    Workload work(kOdd, 9, random);
    backend.load(experts, {.quantize_bits = bits}).forward(work.batch());
    const std::vector<float> expected = std::exchange(work.output, std::vector<float>(work.output.size()));
    layer.forward(work.batch());
    EXPECT_TRUE(same_bits(work.output, expected)) << bits;
  }
}

TEST(Matrices, AreQuantizedInWholeBlocks) {
  Random random(7);
  Backend backend;
  const Shape shape{96, 64, 4, 2};
  const Experts experts = random_experts(shape, Format::bf16, random);
  expect_sharing_gives_the_same_bits(backend, experts, shape, {.quantize_bits = 4});
  EXPECT_TRUE(fails_with([&] { (void)backend.pack(experts.up, 4, 64, 95, {.quantize_bits = 8}); }, {"multiple of 32"}));
}

TEST(Matrices, InPlaceGiveTheSameBitsAndPassTheirSourceOn) {
  Random random(9);
  const Shape shape = odd_shape(Format::q4_0);
  Experts experts = random_experts(shape, Format::q4_0, random);
  Backend backend({.topology = kThreeNodes});
  const auto pack = [&](Layout layout) {
    return backend.pack(experts.up, shape.experts, shape.intermediate, shape.hidden,
                        {.kernels = Kernels::builtin, .layout = layout});
  };
  const Matrices in_place = pack(Layout::in_place);
  Workload work(shape, 40, random);
  EXPECT_TRUE(same_bits(products_of(in_place, work), products_of(pack(Layout::packed), work)));

  Workload same = work;
  backend.load(experts, {.kernels = Kernels::builtin}).forward(work.batch());
  experts.up = in_place.projection();
  backend.load(experts, {.kernels = Kernels::builtin, .layout = Layout::in_place}).forward(same.batch());
  EXPECT_TRUE(same_bits(same.output, work.output));
}

// Each slot on its own, as a token with the weight 1, must give the same bits.
TEST(Slots, AreEachExpertsResultWithoutTheWeightAndZerosWhereUnused) {
  Random random(10);
  const Shape shape = odd_shape(Format::q8_0);
  Experts experts = random_experts(shape, Format::q8_0, random);
  for (const int threads : {1, 19}) {
    experts.router_weight_on_input = threads == 1;
    Backend backend({.threads = threads});
    const Layer layer = backend.load(experts, {.kernels = Kernels::builtin});
    for (const int tokens : {1, 5, 400}) {
      for (const double unused : {0.0, 0.75, 1.0}) {
        Workload work(shape, tokens, random);
        Workload singles({shape.hidden, shape.intermediate, shape.experts, 1}, tokens * shape.top_k, random);
        for (std::size_t slot = 0; slot < work.expert_ids.size(); ++slot) {
          if (std::bernoulli_distribution(unused)(random)) work.expert_ids[slot] = -1;
          std::copy_n(&work.hidden_states[slot / shape.top_k * shape.hidden], shape.hidden,
                      &singles.hidden_states[slot * shape.hidden]);
        }
        singles.expert_ids = work.expert_ids;
        std::ranges::fill(singles.router_weights, 1);
        layer.forward(singles.batch());

        layer.forward(work.batch());  // It leaves its weights in the workspace.
        work.output.assign(singles.output.size(), NAN);
        layer.forward_slots(work.batch());
        EXPECT_EQ(work.output, singles.output) << tokens << " tokens on " << threads;
      }
    }
  }
}

TEST(Matrices, RefuseWhatTheyCannotDo) {
  Random random(8);
  const Shape shape{64, 32, 4, 2};
  Experts experts = random_experts(shape, Format::q8_0, random);
  Backend backend;
  const auto pack = [&](const Projection& projection, int outputs, const LayerOptions& options = {}) {
    return backend.pack(projection, 4, outputs, 64, options);
  };
  EXPECT_TRUE(fails_with([&] { pack(experts.up, 33); }, {"too few"}));
  EXPECT_TRUE(fails_with([&] { pack(experts.up, 0); }, {"outputs"}));
  EXPECT_TRUE(
      fails_with([&] { pack(pack(experts.up, 32).projection(), 32, {.layout = Layout::in_place}); }, {"in place"}));
  const std::vector<float> scales(4, 1);
  EXPECT_TRUE(fails_with([&] { pack({Format::q8_0, experts.up.data, 0, scales}, 32); }, {"no scales"}));

  const Matrices up = pack(experts.up, 32);
  EXPECT_TRUE(fails_with([&] { (void)up.unpack(4); }, {"no expert 4"}));
  Workload work(shape, 1, random);
  work.expert_ids[1] = 5;
  EXPECT_TRUE(fails_with([&] { products_of(up, work); }, {"expert_ids[0][1] is 5"}));

  experts.up = up.projection();
  EXPECT_TRUE(fails_with([&] { (void)backend.load(experts, {.left_out = {1}}); }, {"leave any out"}));
  EXPECT_TRUE(fails_with([&] { (void)backend.load(experts, {.expert_map = {1, 0}}); }, {"map experts"}));
  EXPECT_TRUE(fails_with([&] { (void)Backend().load(experts); }, {"only the backend that packed them"}));
  experts.down = up.projection();
  EXPECT_TRUE(fails_with([&] { (void)backend.load(experts); }, {"down projection", "32 x 64"}));
  backend.shut_down();
  EXPECT_TRUE(fails_with([&] { products_of(up, work); }, {"shut down"}));
}

}  // namespace
}  // namespace hostmoe::test
