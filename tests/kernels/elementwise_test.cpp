// The kernels around the kernels: quantization, the activation and 16-bit conversions.
#include <bit>
#include <cmath>
#include <numeric>

#include "fixtures/reference.hpp"
#include "tests/support/common.hpp"
#include "tests/support/tables.hpp"

namespace hostmoe::test {
namespace {

using namespace kernels;

class ElementwiseTest : public testing::TestWithParam<const KernelTable*> {
 protected:
  const KernelTable& table = *GetParam();

  using Slice = std::array<float, kSliceColumns>;

  [[nodiscard]] Slice round_trip(Format format, const Slice& values) const {
    const InputCodec& codec = *table.format(static_cast<int>(format)).usual.input;
    alignas(64) Slice encoded{};
    Slice decoded{};
    codec.encode(values.data(), kSliceColumns, encoded.data());
    codec.decode(encoded.data(), kSliceColumns, decoded.data());
    return decoded;
  }
};

// The sums that go with the codes are checked by the kernels that read them.
TEST_P(ElementwiseTest, QuantizeRoundsToTheNearestOf127Steps) {
  Random random(1);
  std::normal_distribution<float> normal;
  for (const float size : {1e-30F, 1e-3F, 1.0F, 3000.0F, 1e30F}) {
    Slice values{};
    for (float& value : values) value = size * normal(random);
    const Slice rounded = round_trip(Format::q4_k, values);
    const double step = std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); })) / 127.0;
    for (int i = 0; i < kSliceColumns; ++i) {
      EXPECT_NEAR(values[i] / step, rounded[i] / step, 0.5001);
      EXPECT_NEAR(rounded[i] / step, std::round(rounded[i] / step), 1e-4);
    }
  }
}

TEST_P(ElementwiseTest, InputsForSignedWeightsAreRoundedLikeAnyOther) {
  Random random(1);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 20; ++trial) {
    Slice values{};
    for (float& value : values) value = normal(random);
    EXPECT_EQ(round_trip(Format::q8_0, values), round_trip(Format::q4_k, values));
  }
}

TEST_P(ElementwiseTest, QuantizeKeepsZerosZeroAndNanNan) {
  for (const float tiny : {0.0F, 1e-44F}) EXPECT_EQ(round_trip(Format::q4_k, {tiny}), Slice{});
  for (int i = 0; i < kSliceColumns; ++i) {
    Slice values{5.0F, -7.0F};
    values[i] = NAN;
    for (const Format format : {Format::q4_k, Format::bf16})
      EXPECT_TRUE(std::isnan(round_trip(format, values)[i])) << i;
  }
}

TEST_P(ElementwiseTest, SwigluMatchesDoublePrecision) {
  std::vector<float> gate = {-1e30F, 1e30F, -1e-20F, 0.0F};
  for (int step = -64000; gate.size() < 128032; ++step) gate.push_back(static_cast<float>(step) / 640);
  const std::vector<float> up(gate.size(), -1.5F);
  std::vector<float> out(gate.size());
  table.activate({.limit = INFINITY}, gate.data(), up.data(), static_cast<int>(gate.size()), out.data());
  for (std::size_t i = 0; i < gate.size(); ++i) {
    const double exact = -1.5 * gate[i] / (1 + std::exp(-double{gate[i]}));
    ASSERT_NEAR(out[i], exact, 1e-6 * std::abs(exact) + 1e-35) << gate[i];
  }
  gate[0] = NAN;
  table.activate({.limit = INFINITY}, gate.data(), up.data(), kSliceColumns, out.data());
  EXPECT_TRUE(std::isnan(out[0]));
}

TEST_P(ElementwiseTest, EveryActivationMatchesDoublePrecisionAndPassesNanOn) {
  using enum ActivationKind;
  std::vector<float> gate = {-1e30F, 1e15F, -1e-20F, 0.0F};
  for (int step = -6400; gate.size() < 12832; ++step) gate.push_back(static_cast<float>(step) / 64);
  std::vector<float> up(gate.size());
  for (std::size_t i = 0; i < up.size(); ++i) up[i] = static_cast<float>(i * 37 % 101) / 4 - 12.5F;
  std::vector<float> out(gate.size());
  for (const Activation activation : {Activation{swiglu, 10},
                                      {swiglu_capped, 3},
                                      {swiglu_oai, 7},
                                      {swiglu_oai, 5, 1.25F},
                                      {geglu, INFINITY},
                                      {relu2, INFINITY},
                                      {situ, 25, 4},
                                      {situ, INFINITY, 0.5F},
                                      {reglu, INFINITY},
                                      {geglu_erf, INFINITY},
                                      {silu, INFINITY},
                                      {relu, INFINITY},
                                      {gelu, INFINITY},
                                      {gelu_erf, INFINITY}}) {
    SCOPED_TRACE(static_cast<int>(activation.kind));
    table.activate(activation, gate.data(), up.data(), static_cast<int>(gate.size()), out.data());
    for (std::size_t i = 0; i < gate.size(); ++i) {
      const double exact = fixtures::reference_activation(activation, gate[i], up[i]);
      ASSERT_NEAR(out[i], exact, 1e-5 * std::abs(exact) + 1e-12) << gate[i] << ", " << up[i];
    }
    const std::vector<float> nans(kSliceColumns, NAN);
    table.activate(activation, gate.data(), nans.data(), kSliceColumns, out.data());
    EXPECT_TRUE(std::isnan(out[3]));
    table.activate(activation, nans.data(), up.data(), kSliceColumns, out.data());
    EXPECT_EQ(std::isnan(out[3]), activation.gated());
  }
}

// Checks every value of a 16-bit format against its definition, and the rounding on both sides of every midpoint.
void check_conversions(int fraction_bits, decltype(KernelTable::from_f16) widen, decltype(KernelTable::to_f16) narrow) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int infinity = 0x7FFF >> fraction_bits << fraction_bits;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  constexpr int kCopies = 9;  // a vector and a tail
  for (int bits = 0; bits <= 0xFFFF; ++bits) {
    const int magnitude = bits & 0x7FFF;
    const float sign = bits == magnitude ? 1.0F : -1.0F;
    const auto narrowed = [&](float value) {
      std::array<std::uint16_t, kCopies> out{};
      narrow(std::vector<float>(kCopies, value).data(), kCopies, out.data());
      return out.front() == out.back() ? out.front() : -1;
    };
    std::array<float, kCopies> wide{};
    widen(std::vector<std::uint16_t>(kCopies, bits).data(), kCopies, wide.data());
    if (magnitude > infinity) {
      ASSERT_TRUE(std::isnan(wide.front()) && std::isnan(wide.back())) << bits;
      ASSERT_GT(narrowed(wide.front()) & 0x7FFF, infinity) << bits;
      continue;
    }
    const float exact = sign * (magnitude == infinity ? INFINITY : static_cast<float>(value_of(magnitude)));
    ASSERT_TRUE(wide.front() == exact && wide.back() == exact) << bits;
    ASSERT_EQ(narrowed(exact), bits);
    if (magnitude == infinity) continue;
    const float middle = sign * static_cast<float>((value_of(magnitude) + value_of(magnitude + 1)) / 2);
    ASSERT_EQ(narrowed(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrowed(middle), bits + bits % 2);
    ASSERT_EQ(narrowed(std::nextafter(middle, sign * INFINITY)), bits + 1);
  }
}

TEST_P(ElementwiseTest, F16ConvertsExactly) { check_conversions(10, table.from_f16, table.to_f16); }
TEST_P(ElementwiseTest, Bf16ConvertsExactly) { check_conversions(7, table.from_bf16, table.to_bf16); }

INSTANTIATE_TEST_SUITE_P(, ElementwiseTest, testing::ValuesIn(tested_tables()), testing::PrintToStringParamName());

TEST(Registry, NamesAndSizes) {
  for (const Format format : all_formats()) EXPECT_EQ(find_format(format_name(format)), format);
  EXPECT_EQ(find_format("Q4_K"), Format::q4_k);
  EXPECT_EQ(find_format("q4"), std::nullopt);
  EXPECT_EQ(row_bytes(Format::q6_k, 512), 420U);
  EXPECT_EQ(row_bytes(Format::bf16, 7), 14U);
  EXPECT_TRUE(fails_with([] { row_bytes(Format::q4_k, 704); }, {"q4_k", "256", "704"}));
  EXPECT_TRUE(fails_with([] { format_name(static_cast<Format>(99)); }, {"99"}));
  EXPECT_TRUE(fails_with([] { select_tier("avx9"); }, {"avx9", "portable"}));
}

}  // namespace
}  // namespace hostmoe::test
