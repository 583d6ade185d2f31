#include "kernels/requantize.hpp"

#include <algorithm>
#include <array>

#include "kernels/formats/q4_q5.hpp"
#include "kernels/formats/q8_0.hpp"

namespace hostmoe::kernels {
namespace {

using F32 = float __attribute__((vector_size(16)));
using I32 = std::int32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kVectors = kSliceColumns / kLanes;

using Codes = std::array<std::int32_t, kSliceColumns>;

// The value of the largest magnitude, with its sign. Compared as integers, NaN is the largest, and so becomes the
// scale.
float extreme_of(const float* values) {
  std::int32_t positive = 0;
  std::int32_t negative = 0;
  for (int i = 0; i < kSliceColumns; ++i) {
    positive = std::max(positive, bits_as<std::int32_t>(values[i]));
    negative = std::max(negative, bits_as<std::int32_t>(-values[i]));
  }
  return positive >= negative ? bits_as<float>(positive) : -bits_as<float>(negative);
}

// Returns the scale that fits those codes best, by least squares.
float round_codes(const float* values, float scale, float lowest, float highest, Codes& codes) {
  const float inverse = scale != 0 ? 1 / scale : 0;
  F32 products{};
  F32 squares{};
  for (int v = 0; v < kVectors; ++v) {
    const auto value = load<F32>(values + v * kLanes);
    F32 code = value * inverse;
    code = code > lowest ? code : lowest;
    code = code < highest ? code : highest;
    code = code + kRoundingShift - kRoundingShift;
    store(&codes[v * kLanes], __builtin_convertvector(code, I32));
    products += code * value;
    squares += code * code;
  }
  const float norm = squares[0] + squares[1] + squares[2] + squares[3];
  return norm > 0 ? (products[0] + products[1] + products[2] + products[3]) / norm : scale;
}

void encode_q8_0(const float* values, std::byte* block) {
  Codes codes;
  const std::uint16_t scale = float_to_f16(extreme_of(values) / 127);
  round_codes(values, f16_to_float(scale), -127, 127, codes);
  store(block, scale);
  for (int i = 0; i < kSliceColumns; ++i) block[Q80Format::kCodesAt + i] = static_cast<std::byte>(codes[i]);
}

// The extreme value takes -8, the one code without a positive twin.
void encode_q4_0(const float* values, std::byte* block) {
  Codes codes;
  store(block, float_to_f16(round_codes(values, extreme_of(values) / -8, -8, 7, codes)));
  for (int i = 0; i < 16; ++i)
    block[Q40Format::kCodesAt + i] = static_cast<std::byte>((codes[i] + 8) | (codes[i + 16] + 8) << 4);
}

}  // namespace

void requantize_row(const FormatInfo& from, const std::byte* row, int columns, const FormatInfo& to, std::byte* out) {
  constexpr int kPiece = 1024;
  const auto encode = to.public_id() == Format::q8_0 ? encode_q8_0 : encode_q4_0;
  std::array<float, kPiece> values;
  for (int first = 0; first < columns; first += kPiece) {
    const int count = std::min(kPiece, columns - first);
    from.decode_row(row + from.row_bytes(first), count, values.data());
    std::fill(values.begin() + count, values.begin() + to.packed_columns(count), 0.0F);
    for (int column = 0; column < count; column += kSliceColumns, out += to.block_bytes) encode(&values[column], out);
  }
}

}  // namespace hostmoe::kernels
