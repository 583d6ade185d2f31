#include "checkpoint/encodings.hpp"

#include <cstring>

#include "kernels/formats/list.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::checkpoint {
namespace {

using namespace kernels;

constexpr int kSliceBytes = kSliceColumns / 2;
constexpr int kUsualZeroPoint = 8;

// From columns in order to runs of 2 * Half columns, whose byte j holds columns j (low nibble) and j + Half.
template <int Half>
Bytes16 paired_nibbles(const std::byte* codes) {
  const auto bytes = load<Bytes16>(codes);
  const Bytes16 first = zip<1, 0>(bytes & 15, bytes >> 4);
  const Bytes16 second = zip<1, 1>(bytes & 15, bytes >> 4);
  if constexpr (Half == 8) return zip<8, 0>(first, second) | zip<8, 1>(first, second) << 4;
  return first | second << 4;
}

// The scales and zero points of one row.
class RowScales {
 public:
  RowScales(const StoredMatrix& matrix, int row, int first_column)
      : matrix_(matrix),
        row_(row),
        scales_(matrix.scales.at(row / matrix.block_rows, 0)),
        group_(first_column / matrix.block_columns),
        left_(matrix.block_columns - first_column % matrix.block_columns) {}

  void advance(int columns) {
    for (left_ -= columns; left_ <= 0; left_ += matrix_.block_columns) ++group_;
  }

  [[nodiscard]] const std::byte* bits(int ahead = 0) const {
    return scales_ + (group_ + ahead) * matrix_.scales.column_stride;
  }
  [[nodiscard]] float value() const { return read_scale(bits(), matrix_.scale_type); }

  [[nodiscard]] std::uint8_t zero_point() const {
    if (matrix_.zero_points.bytes.empty()) return kUsualZeroPoint;
    return (load<std::uint32_t>(matrix_.zero_points.at(row_ / 8, group_)) + matrix_.zero_point_addend) >> row_ % 8 * 4 &
           15;
  }

  [[nodiscard]] bool is_bf16() const { return matrix_.scale_type == ScaleType::bf16; }

 private:
  const StoredMatrix& matrix_;
  int row_;
  const std::byte* scales_;
  int group_;
  int left_;
};

template <class F>
void copy_nibbles(const std::byte* codes, std::byte* block) {
  for (int at = 0; at < F::kBlockColumns / 2; at += kSliceBytes)
    store(block + F::kCodesAt + at, paired_nibbles<16>(codes + at));
}

template <class F, int ScaleBytes>
void scale_then_nibbles(const RowScales& scales, const std::byte* codes, std::byte* block) {
  std::memcpy(block, scales.bits(), ScaleBytes);
  copy_nibbles<F>(codes, block);
}

void int4_by_128(const RowScales& scales, const std::byte* codes, std::byte* block) {
  using F = Int4By128Format;
  scale_then_nibbles<F, 2>(scales, codes, block);
  block[F::kZeroPointAt] = static_cast<std::byte>(scales.zero_point() | (scales.is_bf16() ? F::kScaleIsBf16 : 0));
}

void int4_any(const RowScales& scales, const std::byte* codes, std::byte* block) {
  store(block, scales.value());
  store(block + Int4AnyFormat::kZeroPointAt, scales.zero_point());
  copy_nibbles<Int4AnyFormat>(codes, block);
}

// The block's scales have no sign, so a minus moves to the codes.
void nvfp4(const RowScales& scales, const std::byte* codes, std::byte* block) {
  std::uint32_t four_scales = 0;
  for (int i = 0; i < 4; ++i) four_scales |= std::to_integer<std::uint32_t>(*scales.bits(i)) << 8 * i;
  store(block, four_scales & 0x7F7F7F7F);
  std::byte* out = block + Nvfp4Format::kCodesAt;
  for (int at = 0; at < 2 * kSliceBytes; at += kSliceBytes) store(out + at, paired_nibbles<8>(codes + at));
  for (int i = 0; (four_scales & 0x80808080) != 0 && i < 2 * kSliceBytes; ++i) {
    if ((four_scales >> i / 8 * 8 & 0x80) != 0) out[i] ^= std::byte{0x88};
  }
}

void mxfp8(const RowScales& scales, const std::byte* codes, std::byte* block) {
  std::memcpy(block, codes, kSliceColumns);
  block[Mxfp8Format::kScaleAt] = *scales.bits();
}

void fp8_block(const RowScales& scales, const std::byte* codes, std::byte* block) {
  std::memcpy(block, codes, kSliceColumns);
  store(block + Fp8BlockFormat::kScaleAt, scales.value());
}

template <class F, int Bits, auto WriteBlock>
Encoding encoding(Format format) {
  const Assembler assemble = [](const StoredMatrix& matrix, int row, int first_column, int columns,
                                const std::byte* codes, std::byte* blocks) {
    RowScales scales(matrix, row, first_column);
    for (; columns > 0; columns -= F::kBlockColumns, codes += F::kBlockColumns * Bits / 8, blocks += F::kBlockBytes) {
      WriteBlock(scales, codes, blocks);
      scales.advance(F::kBlockColumns);
    }
  };
  return {format, &format_infos()[kFormatIndex<F>], Bits, assemble};
}

}  // namespace

float read_scale(const std::byte* from, ScaleType type) {
  switch (type) {
    case ScaleType::f16: return f16_to_float(load<std::uint16_t>(from));
    case ScaleType::bf16: return bf16_to_float(load<std::uint16_t>(from));
    case ScaleType::e8m0: return e8m0_to_float(load<std::uint8_t>(from));
    case ScaleType::f32: break;
  }
  return load<float>(from);
}

Encoding plain_encoding(Format format) {
  const FormatInfo& info = format_info(format);
  return {format, &info, 8 * info.block_bytes / info.block_columns};
}

Encoding fp8_block_encoding() { return encoding<Fp8BlockFormat, 8, fp8_block>(Format::fp8); }
Encoding mxfp8_encoding() { return encoding<Mxfp8Format, 8, mxfp8>(Format::mxfp8); }
Encoding mxfp4_encoding() { return encoding<Mxfp4Format, 4, scale_then_nibbles<Mxfp4Format, 1>>(Format::mxfp4); }
Encoding nvfp4_encoding() { return encoding<Nvfp4Format, 4, nvfp4>(Format::nvfp4); }

Encoding int4_encoding(const StoredMatrix& matrix) {
  constexpr int kLong = Int4By128Format::kBlockColumns;
  const bool is_bf16 = matrix.scale_type == ScaleType::bf16;
  if (is_bf16 || matrix.scale_type == ScaleType::f16) {
    if (matrix.block_columns % kLong == 0 && matrix.columns % kLong == 0)
      return encoding<Int4By128Format, 4, int4_by_128>(Format::int4);
    if (matrix.zero_points.bytes.empty()) {
      return is_bf16 ? encoding<Int4Format, 4, scale_then_nibbles<Int4Format, 2>>(Format::int4)
                     : encoding<Q40Format, 4, scale_then_nibbles<Q40Format, 2>>(Format::int4);
    }
  }
  return encoding<Int4AnyFormat, 4, int4_any>(Format::int4);
}

}  // namespace hostmoe::checkpoint
