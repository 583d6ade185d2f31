// Each kernel against the scalar decoder, with guard pages behind its weights, inputs and sums.
#include <cmath>
#include <deque>

#include "kernels/onednn/choice.hpp"
#include "kernels/registry.hpp"
#include "tests/support/common.hpp"
#include "tests/support/guarded.hpp"
#include "tests/support/tables.hpp"

namespace hostmoe::test {
namespace {

using namespace kernels;

constexpr int kPanels = 3;
constexpr int kRows = kPanels * kPanelRows;

// The private forms too.
using IndexAndIsa = std::tuple<int, const KernelTable*>;

class KernelFixture : public testing::TestWithParam<IndexAndIsa> {
 protected:
  const FormatInfo& info = format_infos()[std::get<0>(GetParam())];
  const KernelTable& table = *std::get<1>(GetParam());
  const FormatKernels own = table.format(info.wide_index);
  // It ends in a partial stage where the format allows one. oneDNN's int8 wants a multiple of 64.
  const int columns = 512 + (info.name == "int8" ? 64 : info.block_columns);
  Random random{7};
  const std::size_t panel_bytes = info.wide().panel_bytes(columns);
  Guarded<std::byte> packed{kPanels * panel_bytes};
  Guarded<std::byte> unpacked{kRows * info.row_bytes(columns)};
  std::vector<float> decoded = std::vector<float>(static_cast<std::size_t>(kRows) * columns);
  std::vector<float> inputs = std::vector<float>(static_cast<std::size_t>(kMaxTileTokens) * columns);
  std::vector<float> seen;  // the inputs as the last kernel saw them
  std::deque<Guarded<std::byte>> encoded;
  double operand_error = 0;  // relative, if the kernel rounds its operands again
  std::vector<const void*> rows;

  void SetUp() override {
    use_weights(fixtures::random_rows(info, kRows, columns, random));
    std::normal_distribution<float> normal;
    for (float& value : inputs) value = normal(random);
  }

  void use_weights(const std::vector<std::byte>& source) {
    const std::size_t row = info.row_bytes(columns);
    std::ranges::copy(source, unpacked.data());
    for (int r = 0; r < kRows; ++r) info.decode_row(&source[r * row], columns, &decoded[r * columns]);
    for (int p = 0; p < kPanels; ++p) {
      const Guarded<std::byte> panel(info.panel_bytes(columns));
      table.format(info.index).pack(&source[p * kPanelRows * row], row, kPanelRows, columns, panel.data(), {});
      if (const WidenKernel widen = table.format(info.index).widen) {
        widen(panel.data(), columns, &packed[p * panel_bytes], panel.data());
      } else {
        std::ranges::copy(panel.span(), &packed[p * panel_bytes]);
      }
    }
  }

  // Encodes the first tokens for the kernels that follow.
  void use_inputs(const InputCodec& codec, int tokens) {
    seen.resize(static_cast<std::size_t>(tokens) * columns);
    rows.clear();
    for (int t = 0; t < tokens; ++t) {
      std::byte* row = encoded.emplace_back(columns / kSliceColumns * codec.slice_bytes).data();
      codec.encode(&inputs[t * columns], columns, row);
      codec.decode(row, columns, &seen[t * columns]);
      rows.push_back(row);
    }
  }

  template <class Kernel>
  std::vector<float> run(Kernel kernel, int tokens, kernels::Prefetch prefetch = kernels::Prefetch::two_streams) {
    const std::vector<const void*> first_rows(rows.begin(), rows.begin() + tokens);
    const Guarded<float> sums((tokens - 1) * kSumsStride + kRows);
    std::ranges::fill(sums.span(), NAN);
    kernel(Product{packed.data(), panel_bytes, kPanels, columns, first_rows.data(), tokens, sums.data(), packed.data(),
                   nullptr, prefetch});

    std::vector<float> result;
    for (int i = 0; i < tokens * kRows; ++i) result.push_back(sums[i / kRows * kSumsStride + i % kRows]);
    return result;
  }

  // Runs the kernel on the first tokens, and checks each sum against double precision.
  template <class Kernel>
  std::vector<float> check(Kernel kernel, const InputCodec& codec, int tokens) {
    use_inputs(codec, tokens);
    std::vector<float> result = run(kernel, tokens);
    for (int i = 0; i < tokens * kRows; ++i) {
      if (!expect_dot(result[i], &decoded[i % kRows * columns], &seen[i / kRows * columns])) {
        ADD_FAILURE() << "token " << i / kRows << " of " << tokens << ", row " << i % kRows << ": " << result[i];
        break;
      }
    }
    return result;
  }

  // A sum passes through at most 64 float roundings, each within 2^-24 of the sum of magnitudes. One wrong code among
  // these columns is some fifty times more.
  [[nodiscard]] bool expect_dot(float actual, const float* weights, const float* values) const {
    double exact = 0;
    double magnitude = 0;
    for (int c = 0; c < columns; ++c) {
      exact += double{weights[c]} * values[c];
      magnitude += std::abs(double{weights[c]} * values[c]);
    }
    return std::abs(actual - exact) <= (64 * 0x1p-24 + operand_error) * magnitude;
  }

  // What this tier adds to the one below it.
  [[nodiscard]] std::vector<BuiltinKernel> own_kernels() const {
    if (table.below != nullptr || own.usual.multiply == own.precise.multiply) return {own.usual};
    return {own.usual, own.precise};
  }

  void check_every_height(BuiltinKernel product) {
    const MultiplyKernel kernel = product.multiply;
    const std::vector<float> full = check(kernel, *product.input, kMaxTileTokens);
    for (int tokens = 1; tokens < kMaxTileTokens && !HasFailure(); ++tokens) {
      const std::vector<float> expected(full.begin(), full.begin() + tokens * kRows);
      EXPECT_TRUE(same_bits(run(kernel, tokens), expected)) << tokens;
      if (tokens <= product.row_tokens && product.multiply_rows != nullptr) {
        const auto from_rows = [&](Product in_place) {
          in_place.weights = unpacked.data();
          product.multiply_rows(in_place);
        };
        EXPECT_TRUE(same_bits(run(from_rows, tokens), expected)) << tokens << ", from rows";
      }
      if (table.lanes < kernels::kLanesForPrefetchChoice) continue;
      EXPECT_TRUE(same_bits(run(kernel, tokens, kernels::Prefetch::eight_streams), expected)) << tokens;
      EXPECT_TRUE(same_bits(run(kernel, tokens, kernels::Prefetch::one_stream), expected)) << tokens;
    }
  }

  // Blocks filled with one byte reach each format's largest and smallest codes in every column at once, and inputs of
  // one magnitude all become +-127: the sums that would saturate or wrap 16 bits.
  void use_extremes() {
    const std::size_t unit = info.row_bytes(info.block_columns);
    std::vector<std::byte> source = fixtures::random_rows(info, kRows, columns, random);
    std::vector<std::byte> block(unit);
    std::vector<float> values(info.block_columns);
    constexpr std::array kFills = {0x00, 0xFF, 0x80, 0x7F, 0x77, 0xF0};
    for (std::size_t at = 0; at < source.size(); at += unit) {
      // Pairs of bytes take the fill unless that makes the scale absurd or zero.
      for (std::size_t pair = info.panel_wide_bytes(); pair < unit; pair += 2) {
        std::copy_n(&source[at], unit, block.begin());
        const std::size_t from_end = std::min<std::size_t>(pair + 2, unit);
        std::fill(block.end() - from_end, block.end() - pair,
                  std::byte(kFills[at / info.row_bytes(columns) % kFills.size()]));
        info.decode_row(block.data(), info.block_columns, values.data());
        const bool sane = std::ranges::all_of(values, [](float value) { return std::abs(value) < 1e3F; });
        if (sane && std::ranges::any_of(values, [](float value) { return std::abs(value) > 1e-4F; })) {
          std::ranges::copy(block, &source[at]);
        }
      }
    }
    use_weights(source);
    for (int i = 0; i < kMaxTileTokens * columns; ++i) {
      const int pattern = i / columns % 3;
      inputs[i] = pattern == 0 || (pattern == 1 && i % 4 < 2) ? 3000.0F : -3000.0F;
    }
  }
};

using KernelTest = KernelFixture;

class ExpandKernelTest : public KernelFixture {};
class OneDnnKernelTest : public KernelFixture {};
class Mxfp8KernelTest : public KernelFixture {};

TEST_P(ExpandKernelTest, ExpandEqualsTheScalarDecoder) {
  const Guarded<float> out(static_cast<std::size_t>(columns) * kPanelRows);
  for (int panel = 0; panel < kPanels; ++panel) {
    own.expand(&packed[panel * panel_bytes], columns, out.data(), kPanelRows);
    for (int i = 0; i < columns * kPanelRows; ++i) {
      ASSERT_EQ(out[i], decoded[(panel * kPanelRows + i % kPanelRows) * columns + i / kPanelRows]) << i;
    }
  }
}

TEST_P(KernelTest, EveryHeightIsRightAndGivesATokenTheSameBits) {
  for (const BuiltinKernel product : own_kernels()) check_every_height(product);
}

TEST_P(KernelTest, ExtremeCodesDoNotOverflow) {
  use_extremes();
  for (const BuiltinKernel product : own_kernels()) {
    for (const int tokens : {1, 3, 13}) check(product.multiply, *product.input, tokens);
  }
}

TEST_P(Mxfp8KernelTest, NanScaleSpoilsItsRowAndNoOther) {
  std::vector<std::byte> source = fixtures::random_rows(info, kRows, columns, random);
  source[info.row_bytes(info.block_columns) - 1] = std::byte{0xFF};
  use_weights(source);
  for (const BuiltinKernel product : own_kernels()) {
    use_inputs(*product.input, kMaxTileTokens);
    for (const int tokens : {1, kMaxTileTokens}) {
      const std::vector<float> sums = run(product.multiply, tokens);
      for (int i = 0; i < tokens * kRows; ++i) ASSERT_EQ(std::isnan(sums[i]), i % kRows == 0) << i;
    }
  }
}

TEST_P(OneDnnKernelTest, IsRightInEveryShapeClass) {
  const OneDnnKind kind = onednn_kind(table, info.wide(), columns, true);
  const bool is_narrow = table.matmul.pair_columns != nullptr && info.name != "f32" && info.name != "f16";
  ASSERT_EQ(kind.operands, !is_narrow            ? Operands::floats
                           : info.name == "bf16" ? Operands::packed_bf16
                           : info.name == "int8" ? Operands::packed_int8
                                                 : Operands::decoded_bf16);
  const InputCodec& codec = *onednn_input(table, info.wide(), kind);
  const auto onednn = make_onednn_multiplier(table, kind, 1);
  const auto multiply = [&](Product product) {
    ASSERT_TRUE(onednn->take_inputs(std::span(product.inputs, product.tokens), 0));
    product.expand = own.expand;
    onednn->multiply(product, 0);
  };
  // A weight in bf16 is within 2^-8. A 16-bit integer is within 2^-16 of the largest, which is below 8 means.
  const double rounding = kind.operands == Operands::packed_int8    ? 0x1p-13
                          : kind.operands == Operands::decoded_bf16 ? 0x1p-8
                                                                    : 0;
  for (const int tokens : {64, 1, 2, 5, 9, 17, 31, 33, 49}) {
    operand_error = rounding / 4;  // random errors over more than 512 columns mostly cancel
    check(multiply, codec, tokens);
  }
  if (!is_narrow) return;
  operand_error = rounding;
  use_extremes();
  check(multiply, codec, 13);
}

auto formats_and_tables(bool (*wanted)(const FormatInfo& info, const KernelTable& table)) {
  std::vector<IndexAndIsa> cases;
  for (const FormatInfo& info : format_infos()) {
    for (const KernelTable* table : tested_tables()) {
      if (wanted(info, *table)) cases.emplace_back(info.index, table);
    }
  }
  return testing::ValuesIn(cases);
}

std::string name_of(const testing::TestParamInfo<IndexAndIsa>& test) {
  return std::string(format_infos()[std::get<0>(test.param)].name) + "_" + std::get<1>(test.param)->isa;
}

bool has_own_kernel(const FormatInfo& info, const KernelTable& table) {
  return table.own_formats[info.wide_index].usual.multiply != nullptr;
}

bool has_own_mxfp8(const FormatInfo& info, const KernelTable& table) {
  return info.name == "mxfp8" && has_own_kernel(info, table);
}

bool has_own_expand(const FormatInfo& /*info*/, const KernelTable& table) { return table.below == nullptr; }

bool has_own_matmul(const FormatInfo& /*info*/, const KernelTable& table) {
  return &table == tested_tables().front() || table.matmul.pair_columns != nullptr;
}

INSTANTIATE_TEST_SUITE_P(, KernelTest, formats_and_tables(has_own_kernel), name_of);
INSTANTIATE_TEST_SUITE_P(, Mxfp8KernelTest, formats_and_tables(has_own_mxfp8), name_of);
INSTANTIATE_TEST_SUITE_P(, ExpandKernelTest, formats_and_tables(has_own_expand), name_of);
INSTANTIATE_TEST_SUITE_P(, OneDnnKernelTest, formats_and_tables(has_own_matmul), name_of);

}  // namespace
}  // namespace hostmoe::test
