#include "checkpoint/encodings.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/formats/list.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::checkpoint {
namespace {

using namespace kernels;

// Calls `visit` with each group of columns and its scales for all of the panel's rows, side by side. Missing rows have
// zeros. It is inlined, since what `visit` captures would otherwise be read from memory again after each store of
// bytes.
template <int Width>
HOSTMOE_INLINE void for_each_group(const StoredMatrix& matrix, PanelRows rows, auto visit) {
  constexpr int kSide = 16 / Width;
  const std::byte* first = matrix.scales.at(rows.first, 0);
  const std::size_t row_stride = matrix.scales.row_stride * rows.step;
  const std::size_t group_stride = matrix.scales.column_stride;
  const int groups = matrix.groups();
  std::byte turned[kSide][Width * kPanelRows];
  if (rows.count == kPanelRows && row_stride == Width) {
    for (int group = 0; group < groups; ++group) visit(group, first + group * group_stride);
  } else if (rows.count == kPanelRows && group_stride == Width && groups >= kSide) {
    for (int group = 0; group < groups;) {
      const int start = std::min(group, groups - kSide);  // The last square may overlap the one before.
      for (int row = 0; row < kPanelRows; row += kSide) {
        transpose_square<Width>(first + row * row_stride + start * Width, row_stride, &turned[0][row * Width],
                                sizeof(turned[0]));
      }
      for (; group < start + kSide; ++group) visit(group, turned[group - start]);
    }
  } else {
    std::ranges::fill(turned[0], std::byte{});
    for (int group = 0; group < groups; ++group) {
      for (int row = 0; row < rows.count; ++row)
        std::memcpy(&turned[0][row * Width], first + row * row_stride + group * group_stride, Width);
      visit(group, turned[0]);
    }
  }
}

// In place of a number of bits, this stands for any but 4 and 8.
constexpr int kOtherBits = 0;

// Those of 8 bits are made signed, as their codes are.
template <int Bits>
HOSTMOE_INLINE Bytes16 zero_points_of(const StoredMatrix& matrix, PanelRows rows, int group) {
  constexpr int kRowsInWord = 32 / Bits;
  constexpr std::uint8_t kFlipped = Bits == 8 ? 0x80 : 0;
  if (matrix.zero_points.bytes.empty()) return Bytes16{} + std::uint8_t{(1 << (Bits - 1)) ^ kFlipped};
  const auto word_of = [&](int row) {
    return load<std::uint32_t>(matrix.zero_points.at(row / kRowsInWord, group)) + matrix.zero_point_addend;
  };
  const bool is_awq = matrix.encoding.recoding == Recoding::awq;
  if (Bits == 4 && (is_awq || (rows.count == kPanelRows && rows.step == 1 && rows.first % kRowsInWord == 0))) {
    const std::uint32_t second = rows.count > kRowsInWord ? word_of(rows.first + kRowsInWord) : 0;
    const auto both = bits_as<Bytes16>(Vector<std::uint32_t, 16>{word_of(rows.first), second});
    const Bytes16 nibbles = zip<1, 0>(both & 15, both >> 4);
    return is_awq ? in_awq_row_order(nibbles) : nibbles;
  }
  Bytes16 zero_points{};
  for (int i = 0, row = rows.first; i < rows.count; ++i, row += rows.step)
    zero_points[i] = (word_of(row) >> row % kRowsInWord * Bits & ((1 << Bits) - 1)) ^ kFlipped;
  return zero_points;
}

template <>
inline Bytes16 zero_points_of<kOtherBits>(const StoredMatrix& matrix, PanelRows rows, int group) {
  const int bits = matrix.encoding.bits;
  if (matrix.zero_points.bytes.empty()) return Bytes16{} + static_cast<std::uint8_t>(1 << (bits - 1));
  const bool fill_words = bits == 2;
  const auto word = [&](int index) -> std::uint64_t {
    return load<std::uint32_t>(matrix.zero_points.at(index, group)) + (fill_words ? matrix.zero_point_addend : 0);
  };
  Bytes16 zero_points{};
  for (int i = 0, bit = rows.first * bits; i < rows.count; ++i, bit += rows.step * bits) {
    const std::uint64_t words = word(bit / 32) | (bit % 32 + bits > 32 ? word(bit / 32 + 1) << 32 : 0);
    zero_points[i] = ((words >> bit % 32) + (fill_words ? 0 : matrix.zero_point_addend & 1)) & ((1 << bits) - 1);
  }
  return zero_points;
}

// The packed blocks that share a group's scale. The last group may be short.
template <class F>
class GroupBlocks {
 public:
  GroupBlocks(const StoredMatrix& matrix, std::byte* panel)
      : panel_(panel), blocks_(matrix.columns / F::kBlockColumns), in_group_(matrix.block_columns / F::kBlockColumns) {}

  // `offset` is that of the field in one row's block.
  template <std::size_t Bytes>
  HOSTMOE_INLINE void fill(int group, int offset, const void* bytes) const {
    for (int block = group * in_group_; block < std::min((group + 1) * in_group_, blocks_); ++block)
      std::memcpy(panel_ + std::size_t{kPackedBlockBytes<F>} * block + offset * kPanelRows, bytes, Bytes);
  }

 private:
  std::byte* panel_;
  int blocks_;
  int in_group_;
};

template <class F, int ScaleAt = 0>
Codes write_e8m0_scales(const KernelTable& /*table*/, const StoredMatrix& matrix, PanelRows rows, std::byte* panel) {
  for_each_group<1>(matrix, rows, [panel](std::size_t block, const std::byte* scales) {
    std::memcpy(panel + block * kPackedBlockBytes<F> + ScaleAt * kPanelRows, scales, kPanelRows);
  });
  return Codes::untouched;
}

template <class F>
Codes write_16_bit_scales(const KernelTable& /*table*/, const StoredMatrix& matrix, PanelRows rows, std::byte* panel) {
  constexpr std::uint8_t kIsBf16 = TypedScale::kScaleIsBf16;
  const Bytes16 type = matrix.scale_type == ScaleType::bf16 ? Bytes16{} + kIsBf16 : Bytes16{};
  for_each_group<2>(matrix, rows, [&, blocks = GroupBlocks<F>(matrix, panel)](int group, const std::byte* scales) {
    blocks.template fill<2 * kPanelRows>(group, 0, scales);
    if constexpr (std::is_base_of_v<TypedScale, F>) {
      constexpr int kBits = std::is_same_v<F, Int4By128Format> ? 4 : kOtherBits;
      const Bytes16 zero_points = zero_points_of<kBits>(matrix, rows, group) | type;
      blocks.template fill<kPanelRows>(group, F::kZeroPointAt, &zero_points);
    }
  });
  return Codes::untouched;
}

template <class F, int Bits, int Width>
Codes write_float_scales(const KernelTable& table, const StoredMatrix& matrix, PanelRows rows, std::byte* panel) {
  const GroupBlocks<F> blocks(matrix, panel);
  const auto widen = matrix.scale_type == ScaleType::bf16 ? table.from_bf16 : table.from_f16;
  for_each_group<Width>(matrix, rows, [&](int group, const std::byte* scales) {
    std::array<float, kPanelRows> floats;
    if constexpr (Width == 2) {
      widen(load<std::array<std::uint16_t, kPanelRows>>(scales).data(), kPanelRows, floats.data());
    } else {
      floats = load<decltype(floats)>(scales);
    }
    const Bytes16 zero_points = zero_points_of<Bits>(matrix, rows, group);
    blocks.template fill<sizeof(floats)>(group, 0, floats.data());
    blocks.template fill<kPanelRows>(group, F::kZeroPointAt, &zero_points);
  });
  return Codes::untouched;
}

// The block's scales have no sign, so a minus moves to the codes. Hardly any file has one.
Codes write_nvfp4_scales(const KernelTable& /*table*/, const StoredMatrix& matrix, PanelRows rows, std::byte* panel) {
  constexpr std::size_t kScales = Nvfp4Format::kCodesAt;
  const auto block_of = [panel](std::size_t group) { return panel + group / kScales * kPackedBlockBytes<Nvfp4Format>; };
  Bytes16 all{};
  for_each_group<1>(matrix, rows, [&all, block_of](std::size_t group, const std::byte* scales) {
    all |= load<Bytes16>(scales);
    store(block_of(group) + group % kScales * kPanelRows, load<Bytes16>(scales) & 0x7F);
  });
  if (bits_as<std::array<std::uint64_t, 2>>(all & 0x80) == std::array<std::uint64_t, 2>{}) return Codes::untouched;
  for_each_group<1>(matrix, rows, [&](std::size_t group, const std::byte* scales) {
    std::byte* codes = block_of(group) + (Nvfp4Format::kCodesAt + 8 * (group % kScales)) * kPanelRows;
    for (int word = 0; word < 2 * kPanelRows; ++word, codes += 4) {
      if (scales[word % kPanelRows] >= std::byte{0x80}) store(codes, load<std::uint32_t>(codes) ^ 0x88888888);
    }
  });
  return Codes::changed;
}

Codes write_fp8_block_scales(const KernelTable& /*table*/, const StoredMatrix& matrix, PanelRows rows,
                             std::byte* panel) {
  const GroupBlocks<Fp8BlockFormat> blocks(matrix, panel);
  for (int group = 0; group < matrix.groups(); ++group) {
    const float scale = read_scale(matrix.scales.at(rows.first / matrix.block_rows, group), matrix.scale_type);
    blocks.fill<sizeof(scale)>(group, Fp8BlockFormat::kScaleAt, &scale);
  }
  return Codes::untouched;
}

template <class F>
Encoding byte_encoding(Format format, ScalesWriter write_scales) {
  return {.format = format, .blocks = &format_infos()[kFormatIndex<F>], .bits = 8, .write_scales = write_scales};
}

template <class F>
Encoding unsigned_byte_encoding(ScalesWriter write_scales) {
  return {Format::int8, &format_infos()[kFormatIndex<F>], 8, F::kCodesAt, Recoding::unsigned_bytes, write_scales};
}

template <class F>
Encoding nibble_encoding(Format format, ScalesWriter write_scales, bool is_awq = false) {
  const Recoding recoding = is_awq ? Recoding::awq : F::kRecoding;
  return {format, &format_infos()[kFormatIndex<F>], 4, F::kCodesAt, recoding, write_scales};
}

template <class F, int Bits>
ScalesWriter float_scales_writer(const StoredMatrix& matrix) {
  return matrix.scale_type == ScaleType::f32 ? write_float_scales<F, Bits, 4> : write_float_scales<F, Bits, 2>;
}

template <class F>
Encoding narrow_encoding(int bits, CodesPacker pack_codes) {
  return {F::kId,         &format_infos()[kFormatIndex<F>], bits,      F::kCodesAt,
          Recoding::none, write_16_bit_scales<F>,           pack_codes};
}

template <class F>
Encoding widening_encoding(Format format, const StoredMatrix& matrix, int bits, int held_bits) {
  return {format,
          &format_infos()[kFormatIndex<F>],
          bits,
          F::kCodesAt,
          Recoding::none,
          float_scales_writer<F, kOtherBits>(matrix),
          dense_codes_packer(bits, held_bits)};
}

}  // namespace

float read_scale(const std::byte* from, ScaleType type) {
  switch (type) {
    case ScaleType::f16: return f16_to_float(load<std::uint16_t>(from));
    case ScaleType::bf16: return bf16_to_float(load<std::uint16_t>(from));
    case ScaleType::e8m0: return e8m0_to_float(load<std::uint8_t>(from));
    case ScaleType::e4m3: return e4m3_to_float(load<std::uint8_t>(from));
    case ScaleType::f32: break;
  }
  return load<float>(from);
}

std::vector<float> read_floats(std::span<const std::byte> bytes, ScaleType type) {
  std::vector<float> values(bytes.size() / scale_bytes(type));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = read_scale(&bytes[i * scale_bytes(type)], type);
  return values;
}

Encoding plain_encoding(Format format) {
  const FormatInfo& info = format_info(format);
  return {format, &info, 8 * info.block_bytes / info.block_columns};
}

Encoding fp8_block_encoding() { return byte_encoding<Fp8BlockFormat>(Format::fp8, write_fp8_block_scales); }

Encoding mxfp8_encoding() {
  return byte_encoding<Mxfp8Format>(Format::mxfp8, write_e8m0_scales<Mxfp8Format, Mxfp8Format::kScaleAt>);
}

Encoding mxfp4_encoding() { return nibble_encoding<Mxfp4Format>(Format::mxfp4, write_e8m0_scales<Mxfp4Format>); }

Encoding nvfp4_encoding() { return nibble_encoding<Nvfp4Format>(Format::nvfp4, write_nvfp4_scales); }

Encoding int4_encoding(const StoredMatrix& matrix) {
  constexpr int kLong = Int4By128Format::kBlockColumns;
  const bool is_awq = matrix.rows_in_element > 1;
  const bool is_bf16 = matrix.scale_type == ScaleType::bf16;
  if (is_bf16 || matrix.scale_type == ScaleType::f16) {
    if (matrix.block_columns % kLong == 0 && matrix.columns % kLong == 0)
      return nibble_encoding<Int4By128Format>(Format::int4, write_16_bit_scales<Int4By128Format>, is_awq);
    if (matrix.zero_points.bytes.empty()) {
      return is_bf16 ? nibble_encoding<Int4Format>(Format::int4, write_16_bit_scales<Int4Format>, is_awq)
                     : nibble_encoding<Q40Format>(Format::int4, write_16_bit_scales<Q40Format>, is_awq);
    }
  }
  return nibble_encoding<Int4AnyFormat>(Format::int4, float_scales_writer<Int4AnyFormat, 4>(matrix), is_awq);
}

Encoding grouped_int8_encoding(const StoredMatrix& matrix) {
  if (matrix.scale_type == ScaleType::f16 && matrix.zero_points.bytes.empty())
    return unsigned_byte_encoding<Q80Format>(write_16_bit_scales<Q80Format>);
  return unsigned_byte_encoding<Int8AnyFormat>(float_scales_writer<Int8AnyFormat, 8>(matrix));
}

Encoding integer_encoding(const StoredMatrix& matrix, int bits) {
  if (bits == 4) return int4_encoding(matrix);
  if (bits == 8) return grouped_int8_encoding(matrix);
  if (bits > 4) return widening_encoding<Int8AnyFormat>(Format::int8, matrix, bits, 8);
  constexpr int kBlock = Int2Format::kBlockColumns;
  if (matrix.scale_type == ScaleType::f32 || matrix.block_columns % kBlock != 0 || matrix.columns % kBlock != 0)
    return widening_encoding<Int4AnyFormat>(Format::int4, matrix, bits, 4);
  return bits == 2 ? narrow_encoding<Int2Format>(2, nullptr) : narrow_encoding<Int3Format>(3, dense_codes_packer(3, 3));
}

Encoding signed_int8_encoding(const StoredMatrix& matrix) {
  Encoding encoding = grouped_int8_encoding(matrix);
  encoding.recoding = Recoding::none;
  return encoding;
}

Encoding ordered_mxfp4_encoding() {
  Encoding encoding = plain_encoding(Format::mxfp4);
  encoding.pack_codes = pack_ordered_mxfp4;
  return encoding;
}

sources::Planes planes_of(const StoredMatrix& matrix) {
  const Encoding& encoding = matrix.encoding;
  const int format = encoding.blocks->index;
  ScaleType type = matrix.scale_type;
  if (encoding.format == Format::mxfp4 || encoding.format == Format::mxfp8) type = ScaleType::e8m0;
  if (encoding.format == Format::nvfp4) type = ScaleType::e4m3;
  sources::Planes planes{
      .bits = encoding.bits,
      .held_bits = encoding.pack_codes == nullptr
                       ? encoding.bits
                       : 8 * (encoding.blocks->block_bytes - encoding.codes_at) / encoding.blocks->block_columns,
      .recoding = encoding.recoding,
      .group_rows = matrix.block_rows,
      .group_columns = matrix.block_columns,
      .scale_type = type,
      .held_scale_type = type,
      .codes_at = encoding.codes_at};
  const bool has_float_scales = format == kFormatIndex<Int4AnyFormat> || format == kFormatIndex<Int8AnyFormat>;
  if (has_float_scales || format == kFormatIndex<Fp8BlockFormat>) planes.held_scale_type = ScaleType::f32;
  if (encoding.codes_at == 0) planes.scale_at = Fp8BlockFormat::kScaleAt;
  if (!matrix.zero_points.bytes.empty()) planes.zero_point_at = scale_bytes(planes.held_scale_type);
  return planes;
}

}  // namespace hostmoe::checkpoint
