// Every way in which a file can lay out codes and scales, packed by every instruction set, against plain arithmetic.
#include "kernels/planes/encodings.hpp"

#include <cmath>
#include <deque>
#include <utility>

#include "base/rounding.hpp"
#include "checkpoint/stored_matrix.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "kernels/scalar.hpp"
#include "sources/source.hpp"
#include "tests/support/common.hpp"
#include "tests/support/guarded.hpp"
#include "tests/support/tables.hpp"

namespace hostmoe::test {
namespace {

using checkpoint::ScaleType;
using checkpoint::StoredMatrix;

struct StoredKind {
  Format format;
  int element_bytes;
  int block_columns = 0;
  ScaleType scale_type = ScaleType::e8m0;
  bool has_zero_points = false;
  bool is_awq = false;
  int bits = 0;  // of integers that fill words without gaps; 8 stands for signed bytes
};

int bits_of(const StoredKind& kind) {
  const bool has_bytes = kind.format == Format::int8 || kind.format == Format::fp8 || kind.format == Format::mxfp8;
  return kind.bits != 0 ? kind.bits : has_bytes ? 8 : 4;
}

constexpr std::array kStoredKinds = {StoredKind{Format::f32, 4},
                                     StoredKind{Format::f16, 2},
                                     StoredKind{Format::bf16, 2},
                                     StoredKind{Format::int8, 1},
                                     StoredKind{Format::fp8, 1},
                                     StoredKind{Format::fp8, 1, 128, ScaleType::f32},
                                     StoredKind{Format::mxfp8, 1, 32},
                                     StoredKind{Format::mxfp4, 1, 32},
                                     StoredKind{Format::nvfp4, 1, 16, ScaleType::e4m3},
                                     StoredKind{Format::int4, 4, 32, ScaleType::bf16},
                                     StoredKind{Format::int4, 4, 96, ScaleType::f16},
                                     StoredKind{Format::int4, 4, 256, ScaleType::bf16},
                                     StoredKind{Format::int4, 4, 2147483520, ScaleType::f16},
                                     StoredKind{Format::int4, 4, 128, ScaleType::f16, true},
                                     StoredKind{Format::int4, 4, 64, ScaleType::f16, true},
                                     StoredKind{Format::int4, 4, 32, ScaleType::bf16, true},
                                     StoredKind{Format::int4, 4, 32, ScaleType::f32, true},
                                     StoredKind{Format::int4, 4, 128, ScaleType::f16, true, true},
                                     StoredKind{Format::int4, 4, 32, ScaleType::bf16, true, true},
                                     StoredKind{Format::int8, 4, 128, ScaleType::f16},
                                     StoredKind{Format::int8, 4, 32, ScaleType::bf16},
                                     StoredKind{Format::int8, 4, 64, ScaleType::f16, true},
                                     StoredKind{Format::int2, 4, 128, ScaleType::f16, false, false, 2},
                                     StoredKind{Format::int2, 4, 64, ScaleType::bf16, true, false, 2},
                                     StoredKind{Format::int3, 4, 128, ScaleType::bf16, false, false, 3},
                                     StoredKind{Format::int3, 4, 64, ScaleType::f16, true, false, 3},
                                     StoredKind{Format::int4, 4, 32, ScaleType::f16, true, false, 2},
                                     StoredKind{Format::int4, 4, 128, ScaleType::f32, false, false, 3},
                                     StoredKind{Format::int8, 4, 32, ScaleType::f16, true, false, 5},
                                     StoredKind{Format::int8, 4, 64, ScaleType::bf16, false, false, 6},
                                     StoredKind{Format::int8, 4, 128, ScaleType::f32, true, false, 7},
                                     StoredKind{Format::int8, 1, 128, ScaleType::f16, false, false, 8},
                                     StoredKind{Format::int8, 1, 32, ScaleType::bf16, false, false, 8}};

class EncodingTest : public testing::TestWithParam<const kernels::KernelTable*> {
 protected:
  StoredMatrix make_matrix(const StoredKind& kind, int rows, bool transposed, int columns = 640) {
    // Where the format allows it, a row ends within a block. Its scales end within a square.
    const bool is_plain = kind.block_columns == 0;
    const bool is_integer = kind.format == Format::int4 || kind.format == Format::int8 || kind.bits != 0;
    using enum kernels::CodeType;
    const kernels::Scheme scheme{.code_type = is_integer           ? integer
                                              : bits_of(kind) == 8 ? e4m3
                                                                   : e2m1,
                                 .bits = bits_of(kind),
                                 .is_signed = kind.bits == 8,
                                 .is_awq = kind.is_awq,
                                 .has_zero_points = kind.has_zero_points,
                                 .scale_type = kind.scale_type,
                                 .group_rows = kind.format == Format::fp8 ? 32 : 1,
                                 .group_columns = kind.block_columns};
    StoredMatrix matrix{{.encoding = is_plain ? kernels::block_encoding(kind.format) : plane_encoding(scheme, columns),
                         .rows = {rows},
                         .columns = is_plain && kind.format != Format::int8 ? 77 : columns,
                         .element_bytes = kind.element_bytes}};
    const auto plane = [&](std::size_t height, std::size_t width, std::size_t size) {
      const std::span bytes = memory_.emplace_back(height * width * size).span();
      for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
      if (kind.format == Format::fp8 || kind.format == Format::mxfp8 || kind.format == Format::nvfp4) {
        for (const std::byte nan : {std::byte{0x7F}, std::byte{0xFF}})
          std::ranges::replace(bytes, nan, nan ^ std::byte{1});
      }
      return transposed ? kernels::Plane{bytes, size, size * height} : kernels::Plane{bytes, size * width, size};
    };
    if (!is_plain) {
      const int groups = matrix.groups();
      matrix.scales = plane(divide_up(rows, scheme.group_rows), groups, scale_bytes(kind.scale_type));
      if (kind.has_zero_points) matrix.zero_points = plane(divide_up(rows * scheme.bits, 32), groups, 4);
    }
    EXPECT_EQ(matrix.encoding.recipe.format, kind.format);
    matrix.codes =
        kind.is_awq ? plane(rows / 8, matrix.columns, 4)
                    : plane(rows, matrix.columns * matrix.encoding.bits / 8 / kind.element_bytes, kind.element_bytes);
    return matrix;
  }

  // The result is NaN wherever the file's value is not finite, and those are not compared.
  static float weight_at(const StoredMatrix& matrix, int row, int column) {
    using kernels::load;
    const bool is_awq = matrix.encoding.is_awq;
    const int nibble_of_row = is_awq ? row % 2 * 4 + row % 8 / 2 : row % 8;
    const int bit = is_awq ? 32 * column + 4 * nibble_of_row : column * matrix.encoding.bits;
    const std::byte* code =
        matrix.codes.at(is_awq ? row / 8 : row, bit / 8 / matrix.element_bytes) + bit / 8 % matrix.element_bytes;
    const int nibble = load<std::uint8_t>(code) >> bit % 8 & 15;
    constexpr std::array kE2m1 = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
    const float e2m1 = nibble < 8 ? kE2m1[nibble] : -kE2m1[nibble - 8];
    const int group = matrix.encoding.group_columns == 0 ? 0 : column / matrix.encoding.group_columns;
    const std::byte* scale_at = matrix.scales.at(row / matrix.encoding.group_rows, group);
    const float scale =
        matrix.encoding.group_columns == 0 ? 1 : kernels::read_scale(scale_at, matrix.encoding.scale_type);
    if (const int bits = matrix.encoding.bits; bits < 8 && bits != 4) {
      const auto field = [bits](int index, int element_bytes, auto element_at) {
        int value = 0;
        for (int i = 0, at = index * bits; i < bits; ++i, ++at)
          value |= (load<std::uint8_t>(element_at(at / 8 / element_bytes) + at / 8 % element_bytes) >> at % 8 & 1) << i;
        return value;
      };
      const int zero_point = matrix.zero_points.bytes.empty()
                                 ? 1 << (bits - 1)
                                 : field(row, 4, [&](int word) { return matrix.zero_points.at(word, group); });
      return scale * static_cast<float>(field(column, matrix.element_bytes,
                                              [&](int element) { return matrix.codes.at(row, element); }) -
                                        zero_point);
    }
    switch (matrix.encoding.recipe.format) {
      case Format::f32: return load<float>(code);
      case Format::f16: return kernels::f16_to_float(load<std::uint16_t>(code));
      case Format::bf16: return kernels::bf16_to_float(load<std::uint16_t>(code));
      case Format::int8: {
        if (matrix.encoding.recoding == kernels::Recoding::none) return scale * load<std::int8_t>(code);
        const int zero_point = matrix.zero_points.bytes.empty()
                                   ? 128
                                   : load<std::uint8_t>(matrix.zero_points.at(row / 4, group) + row % 4);
        return scale * static_cast<float>(load<std::uint8_t>(code) - zero_point);
      }
      case Format::mxfp4: return e2m1 * scale;
      case Format::nvfp4: return e2m1 * kernels::e4m3_to_float(load<std::uint8_t>(scale_at));
      case Format::int4: {
        const auto zero_points =
            matrix.zero_points.bytes.empty() ? 0x88888888 : load<std::uint32_t>(matrix.zero_points.at(row / 8, group));
        return scale * static_cast<float>(nibble - static_cast<int>(zero_points >> nibble_of_row * 4 & 15));
      }
      default: return kernels::e4m3_to_float(load<std::uint8_t>(code)) * scale;
    }
  }

  static void expect_right(const StoredMatrix& matrix, checkpoint::RowSelection selection) {
    using kernels::kPanelRows;
    const auto source =
        checkpoint::make_projection({matrix}, selection, std::make_shared<checkpoint::LayerStorage>()).source.rows;
    const int padded_rows = round_up(source->rows, kPanelRows);
    const Guarded<std::byte> panels(padded_rows / kPanelRows * source->panel_bytes);
    std::ranges::fill(panels.span(), std::byte{0x55});
    source->pack(*GetParam(), {0, 0, source->rows}, panels.data(), panels.data());

    const int columns = source->format.packed_columns(matrix.columns);
    std::vector<std::byte> blocks(source->format.row_bytes(columns));
    std::vector<float> values(columns);
    for (int row = 0; row < padded_rows; ++row) {
      source->format.unpack_row(&panels[row / kPanelRows * source->panel_bytes], row % kPanelRows, columns,
                                blocks.data());
      source->format.decode_row(blocks.data(), columns, values.data());
      for (int column = 0; column < columns; ++column) {
        const bool is_padding = row >= source->rows || column >= matrix.columns;
        if (is_padding && std::isnan(values[column]) && source->format.panel_wide_bytes() > 0) continue;
        const float expected = is_padding ? 0 : weight_at(matrix, selection.first + row * selection.step, column);
        if (!std::isfinite(expected) || values[column] == expected) continue;
        FAIL() << source->format.name << " has " << values[column] << ", not " << expected << ", in row " << row
               << " and column " << column;
      }
    }
  }

  // Returns how many counts of tokens the tier's kernel can multiply by the matrix's own codes.
  static int expect_loose_like_packed(const StoredMatrix& matrix, checkpoint::RowSelection selection) {
    using namespace kernels;
    const auto source =
        checkpoint::make_projection({matrix}, selection, std::make_shared<checkpoint::LayerStorage>()).source.rows;
    const BuiltinKernel kernel = GetParam()->format(source->format.index).usual;
    if (kernel.multiply_loose == nullptr) return 0;
    const int last_panel = source->rows - kPanelRows;
    const Guarded<std::byte> packed(source->panel_bytes);
    const Guarded<std::byte> scales(source->panel_bytes);
    source->pack(*GetParam(), {0, last_panel, kPanelRows}, packed.data(), packed.data());
    const LooseRows codes = source->view(0).pack_scales(*GetParam(), last_panel, scales.data()).value_or(LooseRows{});
    if (codes.first == nullptr) return 0;

    Random random(5);
    std::deque<Guarded<std::byte>> encoded;
    std::vector<const void*> inputs;
    std::vector<float> values(matrix.columns);
    for (int tokens = 1; tokens <= kernel.row_tokens; ++tokens) {
      for (float& value : values) value = std::normal_distribution<float>()(random);
      std::byte* input = encoded.emplace_back(matrix.columns / kSliceColumns * kernel.input->slice_bytes).data();
      kernel.input->encode(values.data(), matrix.columns, input);
      inputs.push_back(input);
      const auto sums_of = [&](MultiplyKernel multiply, const std::byte* panel) {
        std::vector<float> sums(std::size_t{kSumsStride} * tokens);
        multiply({.weights = panel,
                  .panel_bytes = source->panel_bytes,
                  .panels = 1,
                  .columns = matrix.columns,
                  .inputs = inputs.data(),
                  .tokens = tokens,
                  .sums = sums.data(),
                  .upcoming = panel,
                  .loose = codes});
        return sums;
      };
      const std::vector<float> expected = sums_of(kernel.multiply, packed.data());
      EXPECT_TRUE(std::isnormal(expected[0]));
      EXPECT_TRUE(same_bits(sums_of(kernel.multiply_loose, scales.data()), expected)) << tokens;
    }
    return kernel.row_tokens;
  }

  // The result's scales are positive and moderate, so that its products are finite.
  StoredMatrix make_tame_matrix(const StoredKind& kind, int rows, int columns) {
    StoredMatrix matrix = make_matrix(kind, rows, false, columns);
    const std::span<std::byte> scales = memory_.emplace_back(matrix.scales.bytes.size()).span();
    const std::size_t width = matrix.scales.column_stride;
    const unsigned high_byte = kind.scale_type == ScaleType::e8m0 ? 0x78 : 0x38;
    for (std::size_t i = 0; i < scales.size(); ++i)
      scales[i] = static_cast<std::byte>(i % width == width - 1 ? high_byte + random_() % 4 : random_());
    matrix.scales.bytes = scales;
    return matrix;
  }

  // Returns a storage that takes the matrices' planes for files.
  std::shared_ptr<checkpoint::LayerStorage> storage_of(const std::vector<StoredMatrix>& matrices) {
    const auto storage = std::make_shared<checkpoint::LayerStorage>();
    for (const StoredMatrix& matrix : matrices) {
      for (const kernels::Plane& plane : {matrix.codes, matrix.scales, matrix.zero_points}) {
        files_.push_back({"", [bytes = plane.bytes] { return io::Mapping{bytes, nullptr}; }});
        storage->bytes(files_.back(), 0, plane.bytes.size());
      }
    }
    return storage;
  }

  // The matrix has gate's and up's rows in turns.
  void expect_in_place_like_packed(const StoredMatrix& merged) {
    const auto storage = storage_of({merged});
    const int rows = merged.rows.count / 2;
    const std::vector<std::byte> down =
        fixtures::random_rows(kernels::format_info(Format::f32), merged.columns, rows, random_);
    const auto half = [&](int which) {
      return checkpoint::make_projection({merged}, checkpoint::RowSelection::half(which, merged.rows.count, true),
                                         storage);
    };
    const Experts experts{.count = 1,
                          .hidden_size = merged.columns,
                          .intermediate_size = rows,
                          .gate = half(0),
                          .up = half(1),
                          .down = {.data = down}};
    Backend backend({.threads = 2, .isa = GetParam()->isa});
    expect_same_bits(backend.load(experts), backend.load(experts, {.layout = Layout::in_place}),
                     {merged.columns, rows, 1, 1});
  }

  void expect_same_bits(const Layer& packed, const Layer& in_place, fixtures::Shape shape) {
    for (const int tokens : {1, 4, 5}) {
      Workload work(shape, tokens, random_);
      packed.forward(work.batch());
      const std::vector<float> expected = std::exchange(work.output, std::vector<float>(work.output.size()));
      in_place.forward(work.batch());
      EXPECT_TRUE(std::isnormal(expected[0]));
      EXPECT_TRUE(same_bits(work.output, expected)) << tokens;
    }
  }

  // Writes the matrix from a layer, and reads the result as a checkpoint of plain rows.
  void expect_written_back(const StoredMatrix& matrix, checkpoint::RowSelection selection, Layout layout,
                           MatrixCopy copy = {}) {
    const Projection given = checkpoint::make_projection({matrix}, selection, storage_of({matrix}));
    const bool is_down = copy.matrix == MatrixKind::down;
    const std::vector<std::byte> zeros(sizeof(float) * selection.count * matrix.columns);
    const Projection other{.data = zeros};
    Backend backend({.threads = 2, .isa = GetParam()->isa});
    const Layer layer = backend.load({.count = 1,
                                      .hidden_size = is_down ? selection.count : matrix.columns,
                                      .intermediate_size = is_down ? matrix.columns : selection.count,
                                      .gate = is_down ? other : given,
                                      .up = is_down ? other : given,
                                      .down = is_down ? given : other},
                                     {.layout = layout});
    if (!given.source.rows->format.public_id()) {
      EXPECT_TRUE(fails_with([&] { (void)layer.unpack(0); }, {"private form"}));
    }
    const CopyBytes bytes = layer.copy_bytes(copy);
    const Guarded<std::byte> codes(bytes.codes);
    const Guarded<std::byte> scales(bytes.scales);
    const Guarded<std::byte> zero_points(bytes.zero_points);
    copy.codes = codes.span();
    copy.scales = scales.span();
    copy.zero_points = zero_points.span();
    layer.write_experts({&copy, 1}).wait();

    const std::size_t rows = selection.count / (is_down ? 1 : copy.shards);
    StoredMatrix written{{.encoding = matrix.encoding,
                          .columns = matrix.columns / (is_down ? copy.shards : 1),
                          .codes = {codes.span(), bytes.codes / rows, 1}}};
    written.encoding.is_awq = false;
    if (copy.scale_type) written.encoding.scale_type = ScaleType::f32;
    written.encoding.group_rows = std::max(matrix.encoding.group_rows / selection.step, 1);
    const std::size_t groups = matrix.encoding.group_columns == 0 ? 0 : written.groups();
    const std::size_t width = kernels::scale_bytes(written.encoding.scale_type);
    written.scales = {scales.span(), groups * width, width};
    ASSERT_EQ(bytes.scales, divide_up<std::size_t>(rows, written.encoding.group_rows) * groups * width);
    ASSERT_EQ(bytes.zero_points, matrix.zero_points.bytes.empty() ? 0 : rows * groups);

    std::vector<std::byte> words(4 * rows * groups);
    const std::size_t bits = matrix.encoding.bits;
    for (std::size_t i = 0; groups > 0 && i < bytes.zero_points; ++i) {
      ASSERT_EQ(std::to_integer<int>(zero_points[i]) >> bits, 0);
      for (std::size_t bit = 0, at = i / groups * bits; bit < bits; ++bit, ++at)
        words[4 * (at / 32 * groups + i % groups) + at % 32 / 8] |= (zero_points[i] >> bit & std::byte{1}) << at % 8;
    }
    if (bytes.zero_points > 0) written.zero_points = {words, 4 * groups, 4};

    for (int row = 0; row < static_cast<int>(rows); ++row) {
      for (int column = 0; column < written.columns; ++column) {
        const int given_row = row + (is_down ? 0 : copy.shard * static_cast<int>(rows));
        const float expected = weight_at(matrix, selection.first + given_row * selection.step,
                                         column + (is_down ? copy.shard * written.columns : 0));
        if (!std::isfinite(expected)) continue;
        ASSERT_EQ(weight_at(written, row, column), expected) << "row " << row << ", column " << column;
      }
    }
  }

 private:
  Random random_{3};
  std::deque<Guarded<std::byte>> memory_;
  std::deque<checkpoint::ModelFile> files_;
};

TEST_P(EncodingTest, EveryOrientationAndSelectionOfRowsIsPackedExactly) {
  for (const StoredKind& kind : kStoredKinds) {
    if (kind.is_awq) {
      expect_right(make_matrix(kind, 40, true), {40});
      expect_right(make_matrix(kind, 48, true), checkpoint::RowSelection::half(1, 48, false));
      continue;
    }
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(transposed ? "transposed" : "in rows");
      expect_right(make_matrix(kind, 35, transposed), {35});
      const StoredMatrix merged = make_matrix(kind, 64, transposed);
      for (const bool interleaved : {false, true})
        expect_right(merged, checkpoint::RowSelection::half(1, 64, interleaved));
    }
  }
}

bool has_loose_nibbles(const StoredKind& kind) { return !kind.is_awq && kind.block_columns != 0 && bits_of(kind) == 4; }

TEST_P(EncodingTest, LooseCodesGiveTheBitsOfPackedOnes) {
  const bool reads_rows = GetParam()->format(kernels::format_info(Format::q4_0).index).usual.multiply_rows != nullptr;
  for (const StoredKind& kind : kStoredKinds) {
    if (!has_loose_nibbles(kind)) continue;
    SCOPED_TRACE(testing::Message() << "kind " << &kind - kStoredKinds.data());
    EXPECT_EQ(expect_loose_like_packed(make_tame_matrix(kind, 32, 128), {32}) > 0, reads_rows);
    const auto odd_rows = checkpoint::RowSelection::half(1, 64, true);
    EXPECT_EQ(expect_loose_like_packed(make_tame_matrix(kind, 64, 1152), odd_rows) > 0, reads_rows);
  }
}

// Only the kernels depend on the instruction set, and the tests above have those.
class LayerEncodingTest : public EncodingTest {};

// The last panel is partial, so it must be packed whole.
TEST_P(LayerEncodingTest, InPlaceGivesTheBitsOfPacked) {
  for (const StoredKind& kind : kStoredKinds) {
    SCOPED_TRACE(testing::Message() << "kind " << &kind - kStoredKinds.data());
    if (kind.block_columns != 0 && !kind.is_awq) expect_in_place_like_packed(make_tame_matrix(kind, 2 * 280, 640));
  }
}

TEST_P(LayerEncodingTest, InPlaceReadsTheCodesAndScalesOfTheMappedExpert) {
  constexpr int kSize = 640;
  for (const StoredKind& kind : kStoredKinds) {
    if (!has_loose_nibbles(kind)) continue;
    SCOPED_TRACE(testing::Message() << "kind " << &kind - kStoredKinds.data());
    const std::vector<StoredMatrix> matrices{make_tame_matrix(kind, kSize, kSize),
                                             make_tame_matrix(kind, kSize, kSize)};
    const Projection both = checkpoint::make_projection(matrices, {kSize}, storage_of(matrices));
    const Projection second = checkpoint::make_projection({matrices[1]}, {kSize}, storage_of(matrices));
    const auto experts = [](int count, const Projection& all) {
      return Experts{
          .count = count, .hidden_size = kSize, .intermediate_size = kSize, .gate = all, .up = all, .down = all};
    };
    Backend backend({.threads = 2, .isa = GetParam()->isa});
    expect_same_bits(backend.load(experts(1, second)),
                     backend.load(experts(2, both), {.layout = Layout::in_place, .expert_map = {1}}),
                     {kSize, kSize, 1, 1});
  }
}

// The planes end at a guard page. Each worker's share of a transposed one is some bytes in every column.
TEST_P(LayerEncodingTest, ReadingAheadInPlaceTakesAllCodesAndScalesAndNothingBeyond) {
  for (const StoredKind& kind : kStoredKinds) {
    const int size = make_matrix(kind, 32, kind.is_awq).columns;
    for (const bool transposed : {false, true}) {
      if (kind.is_awq && !transposed) continue;
      SCOPED_TRACE(testing::Message() << "kind " << &kind - kStoredKinds.data() << ", " << transposed);
      const StoredMatrix matrix = make_matrix(kind, size, transposed);
      const Projection all = checkpoint::make_projection({matrix}, {size}, storage_of({matrix}));
      moe::Engine engine({.threads = 2, .spin_budget = std::chrono::microseconds(1)});
      const moe::LoadedLayer layer(
          engine, {.count = 1, .hidden_size = size, .intermediate_size = size, .gate = all, .up = all, .down = all},
          {.layout = Layout::in_place});
      layer.fetch(std::array{0});
      moe::ahead::Expectation expectation;
      expectation.add(0);
      moe::ahead::Reader reader(layer.weights(), layer.computation().target->zones, expectation, {0, 1}, SIZE_MAX);
      double bytes = 0;
      while (const std::size_t more = reader.step()) bytes += static_cast<double>(more);
      const auto whole = static_cast<double>(3 * (matrix.codes.bytes.size() + matrix.scales.bytes.size()));
      EXPECT_NEAR(bytes / whole, 1.0005, 0.001);  // Two shares may have a row of scales in common.
    }
  }
}

TEST_P(LayerEncodingTest, InPlaceKeepsTheSignOfAnNvfp4Scale) {
  StoredMatrix matrix = make_tame_matrix({Format::nvfp4, 1, 16, ScaleType::e4m3}, 2 * 256, 640);
  std::vector<std::byte> scales(matrix.scales.bytes.begin(), matrix.scales.bytes.end());
  scales[2 * 20 * matrix.scales.row_stride + 3] |= std::byte{0x80};  // in gate's second panel
  matrix.scales.bytes = scales;
  expect_in_place_like_packed(matrix);
}

TEST_P(LayerEncodingTest, AnNvfp4ScaleThatIsNanIsRefused) {
  StoredMatrix matrix = make_tame_matrix({Format::nvfp4, 1, 16, ScaleType::e4m3}, 64, 64);
  std::vector<std::byte> scales(matrix.scales.bytes.begin(), matrix.scales.bytes.end());
  scales[20 * matrix.scales.row_stride + 3] = std::byte{0x7F};
  matrix.scales.bytes = scales;
  const Projection all = checkpoint::make_projection({matrix}, {64}, storage_of({matrix}));
  const Experts experts{.count = 1, .hidden_size = 64, .intermediate_size = 64, .gate = all, .up = all, .down = all};
  Backend backend({.threads = 2});
  Random random(1);
  Workload work({64, 64, 1, 1}, 1, random);
  for (const Layout layout : {Layout::packed, Layout::in_place})
    EXPECT_TRUE(
        fails_with([&] { backend.load(experts, {.layout = layout}).forward(work.batch()); }, {"NaN", "rows 16 to 31"}));
}

TEST_P(LayerEncodingTest, ALayerWritesBackPlanesWithTheSameWeights) {
  for (const StoredKind& kind : kStoredKinds) {
    for (const Layout layout : {Layout::packed, Layout::in_place}) {
      for (const bool transposed : {kind.is_awq, true}) {
        SCOPED_TRACE(testing::Message() << "kind " << &kind - kStoredKinds.data()
                                        << (transposed ? ", transposed" : ""));
        expect_written_back(make_matrix(kind, 40, transposed), {40}, layout);
        const StoredMatrix merged = make_matrix(kind, 128, transposed, 1536);
        expect_written_back(merged, checkpoint::RowSelection::half(1, 128, !kind.is_awq), layout,
                            {.shard = 1, .shards = 2});
        if (merged.columns % 2 != 0) continue;
        MatrixCopy down{.matrix = MatrixKind::down, .shard = 1, .shards = 2};
        if (kind.format != Format::nvfp4) down.scale_type = DType::f32;
        expect_written_back(merged, checkpoint::RowSelection::half(1, 128, false), layout, down);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, LayerEncodingTest, testing::Values(kernels::usable_tables().back()),
                         testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(, EncodingTest, testing::ValuesIn(kernels::tested_tables()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace hostmoe::test
