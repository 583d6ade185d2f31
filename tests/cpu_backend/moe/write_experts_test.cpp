// Layers give back the blocks that they were loaded from. encodings_test.cpp has the weights that come as planes.
#include <deque>

#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"
#include "tests/support/guarded.hpp"

namespace hostmoe::test {
namespace {

void expect_blocks_back(const Layer& layer, const Experts& experts, int shards) {
  constexpr int kExpert = 3;
  for (const MatrixKind kind : {MatrixKind::gate, MatrixKind::up, MatrixKind::down}) {
    const bool is_down = kind == MatrixKind::down;
    const Projection& source = is_down ? experts.down : kind == MatrixKind::up ? experts.up : experts.gate;
    const std::size_t matrix_bytes = source.data.size() / experts.count;
    std::deque<Guarded<std::byte>> arrays;
    std::vector<MatrixCopy> copies;
    for (int shard = 0; shard < shards; ++shard)
      copies.push_back({kExpert, kind, arrays.emplace_back(matrix_bytes / shards).span(), {}, {}, shard, shards});
    layer.write_experts(copies).wait();

    std::vector<std::byte> joined;
    const std::size_t run = matrix_bytes / shards / (is_down ? experts.hidden_size : 1);
    for (std::size_t at = 0; at < matrix_bytes / shards; at += run) {
      for (const auto& array : arrays) joined.insert(joined.end(), &array[at], &array[at] + run);
    }
    EXPECT_TRUE(std::ranges::equal(joined, source.data.subspan(kExpert * matrix_bytes, matrix_bytes)));
  }
}

class WriteExpertsTest : public testing::TestWithParam<Format> {};

TEST_P(WriteExpertsTest, RowsOfGateAndUpMayAlternate) {
  Random random(8);
  const Shape shape = odd_shape(GetParam());
  const Experts apart = random_experts(shape, GetParam(), random);
  const std::size_t row = row_bytes(GetParam(), shape.hidden);
  Guarded<std::byte> both(2 * apart.up.data.size());
  for (std::size_t at = 0; at < apart.up.data.size(); at += row) {
    std::copy_n(&apart.gate.data[at], row, &both[2 * at]);
    std::copy_n(&apart.up.data[at], row, &both[2 * at + row]);
  }
  Experts alternating = apart;
  alternating.gate.data = both.span();
  alternating.up.data = both.span().subspan(row);
  alternating.gate.row_stride = alternating.up.row_stride = 2 * row;
  Backend backend({.topology = kThreeNodes});
  for (const Layout layout : {Layout::packed, Layout::in_place, Layout::widened}) {
    const Layer layer = backend.load(alternating, {.layout = layout});
    expect_blocks_back(layer, apart, 1);
    for (const int tokens : {1, 20}) {
      Workload work(shape, tokens, random);
      backend.load(apart).forward(work.batch());
      const std::vector<float> expected = work.output;
      layer.forward(work.batch());
      EXPECT_TRUE(same_bits(work.output, expected));
    }
  }
}

TEST_P(WriteExpertsTest, EveryLayoutGivesTheSourcesBytesWholeAndInShards) {
  Random random(8);
  Shape shape = odd_shape(GetParam());
  shape.intermediate *= 2;
  const Experts experts = random_experts(shape, GetParam(), random);
  Backend backend({.topology = kThreeNodes});
  for (const Layout layout : {Layout::packed, Layout::in_place, Layout::widened}) {
    const Layer layer = backend.load(experts, {.layout = layout, .left_out = {1}});
    expect_blocks_back(layer, experts, 1);
    expect_blocks_back(layer, experts, 2);
  }
}

INSTANTIATE_TEST_SUITE_P(, WriteExpertsTest, testing::ValuesIn(all_formats().begin(), all_formats().end()),
                         testing::PrintToStringParamName());

std::vector<Format> codebook_formats() {
  std::vector<Format> formats(all_formats().begin(), all_formats().end());
  std::erase_if(formats, [](Format format) { return kernels::format_info(format).narrow_blocks == nullptr; });
  return formats;
}

// Unlike random_experts, these take any bytes at all, and enough of them to name every pattern of a codebook.
class WidenedBytesTest : public testing::TestWithParam<Format> {
 protected:
  std::vector<std::byte> any_rows(int rows, int columns) {
    std::vector<std::byte> bytes(rows * row_bytes(GetParam(), columns));
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
    return bytes;
  }

  Random random{11};
  Backend backend{{.topology = kThreeNodes}};
};

TEST_P(WidenedBytesTest, MatricesGiveThemBackWhateverTheirRows) {
  constexpr int kColumns = 2816;
  for (const int rows : {1, 37, 203}) {
    const std::vector<std::byte> bytes = any_rows(2 * rows, kColumns);
    const Matrices matrices = backend.pack({GetParam(), bytes}, 2, rows, kColumns, {.layout = Layout::widened});
    EXPECT_TRUE(std::ranges::equal(matrices.unpack(1), std::span(bytes).last(bytes.size() / 2))) << rows;
  }
}

// Gate and up are the halves of one tensor. Their 200 rows end within a panel, and so do their shards.
TEST_P(WidenedBytesTest, ALayerWritesMergedMatricesThatEndWithinAPanel) {
  constexpr Shape kShape{3072, 200, 4, 2};
  const std::vector<std::byte> merged = any_rows(2 * kShape.experts * kShape.intermediate, kShape.hidden);
  const std::size_t matrix = merged.size() / 2 / kShape.experts;
  const std::vector<std::byte> down(kShape.experts * kShape.hidden * row_bytes(Format::int8, kShape.intermediate));
  const Experts experts{.count = kShape.experts,
                        .hidden_size = kShape.hidden,
                        .intermediate_size = kShape.intermediate,
                        .gate = {GetParam(), merged, 2 * matrix},
                        .up = {GetParam(), std::span(merged).subspan(matrix), 2 * matrix},
                        .down = {Format::int8, down}};
  const Layer layer = backend.load(experts, {.layout = Layout::widened});
  for (const int shards : {1, 8}) {
    const Guarded<std::byte> written(merged.size());
    const std::size_t each = matrix / shards;
    std::vector<MatrixCopy> copies;
    for (int i = 0; i < 2 * kShape.experts * shards; ++i) {
      const MatrixKind kind = i / shards % 2 == 0 ? MatrixKind::gate : MatrixKind::up;
      copies.push_back({i / shards / 2, kind, written.span().subspan(i * each, each), {}, {}, i % shards, shards});
    }
    layer.write_experts(copies).wait();
    EXPECT_TRUE(std::ranges::equal(written.span(), merged)) << shards;
  }
}

TEST_P(WidenedBytesTest, ALayerNeedsNothingOfItsCheckpointAfterTheLoad) {
  const Experts experts = random_experts({256, 512, 4, 2}, GetParam(), random);
  const TemporaryFile file("widened.gguf");
  GgufBuilder builder;
  builder.add_layer(0, experts);
  builder.write(file.path());
  std::optional<Experts> stored = Checkpoint::open(file.path()).experts(0);
  const std::weak_ptr source = stored->up.source.rows;
  const Layer layer = backend.load(*stored, {.layout = Layout::widened});
  stored.reset();
  EXPECT_TRUE(source.expired());
  std::filesystem::resize_file(file.path(), 0);
  expect_blocks_back(layer, experts, 2);
  EXPECT_TRUE(std::ranges::equal(layer.unpack(0).up.data, experts.up.data.first(experts.up.data.size() / 4)));
}

TEST_P(WidenedBytesTest, MatricesSupplyExpertsToEitherLayoutAndLayersThatShareThemWriteThem) {
  constexpr Shape kShape{256, 512, 4, 2};
  const Experts experts = random_experts(kShape, GetParam(), random);
  Experts widened = experts;
  widened.down =
      backend.pack(experts.down, kShape.experts, kShape.hidden, kShape.intermediate, {.layout = Layout::widened})
          .projection();
  expect_blocks_back(backend.load(widened), experts, 2);
  for (const Layout layout : {Layout::packed, Layout::widened}) {
    Layer layer = backend.load(experts, {.layout = layout, .left_out = {1, 3}});
    layer.load_experts(widened, std::array{3, 1});
    expect_blocks_back(layer, experts, 1);
  }
}

INSTANTIATE_TEST_SUITE_P(, WidenedBytesTest, testing::ValuesIn(codebook_formats()), testing::PrintToStringParamName());

TEST(WriteExperts, TheScalesOfRowsAndOfMatricesComeBack) {
  constexpr Shape kShape{64, 40, 2, 1};
  Random random(9);
  Experts experts = random_experts(kShape, Format::fp8, random);
  std::vector<float> by_row(std::size_t{kShape.experts} * kShape.intermediate);
  std::ranges::generate(by_row, [&] { return static_cast<float>(random() % 1000); });
  const std::vector<float> by_matrix = {2, 3};
  experts.up.scales = by_row;
  experts.down.scales = by_matrix;
  Backend backend({.topology = kThreeNodes});
  const Layer layer = backend.load(experts);

  std::vector<float> rows(20);
  std::array<std::uint16_t, 1> matrix{};
  layer
      .write_experts(std::vector<MatrixCopy>{{.expert = 1,
                                              .matrix = MatrixKind::up,
                                              .scales = std::as_writable_bytes(std::span(rows)),
                                              .shard = 1,
                                              .shards = 2},
                                             {.expert = 1,
                                              .matrix = MatrixKind::down,
                                              .scales = std::as_writable_bytes(std::span(matrix)),
                                              .scale_type = DType::bf16}})
      .wait();
  EXPECT_TRUE(std::ranges::equal(rows, std::span(by_row).last(20)));
  EXPECT_EQ(matrix[0], 0x4040);
}

TEST(WriteExperts, BadCopiesAreRefused) {
  Random random(10);
  Backend backend({.threads = 1});
  const Layer layer = backend.load(random_experts({64, 96, 2, 1}, Format::q8_0, random), {.left_out = {1}});
  std::vector<std::byte> room(100);
  const auto refused = [&](const MatrixCopy& copy, std::string_view cause) {
    return fails_with([&] { (void)layer.write_experts({&copy, 1}); }, {cause});
  };
  EXPECT_TRUE(refused({.codes = room}, "take 6528 bytes, not 100"));
  EXPECT_TRUE(refused({.scales = room}, "take 0 bytes"));
  EXPECT_TRUE(refused({.expert = 1}, "left out"));
  EXPECT_TRUE(refused({.expert = 2}, "no expert 2"));
  EXPECT_TRUE(refused({.shard = 2, .shards = 2}, "no shard 2"));
  EXPECT_TRUE(refused({.shards = 5}, "no shard 0 of 5"));
  EXPECT_TRUE(refused({.matrix = MatrixKind::down, .shards = 2}, "encoded 32 together"));
  EXPECT_TRUE(refused({.scale_type = DType::i32}, "scale_type"));
}

}  // namespace
}  // namespace hostmoe::test
