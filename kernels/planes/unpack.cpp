#include "kernels/planes/unpack.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/formats/unpack_field.hpp"

namespace hostmoe::kernels {
namespace {

// Gives 16 bytes of one row's codes the order and the sign that they had in the checkpoint. In a block of nibbles, two
// neighbouring bytes hold two neighbouring columns, and the two that are 8 or 16 further on.
template <Recoding Held>
HOSTMOE_INLINE Bytes16 undo_recoding(Bytes16 codes) {
  if constexpr (Held == Recoding::none) return codes;
  if constexpr (Held == Recoding::unsigned_bytes) return codes ^ 0x80;
  const auto pairs = bits_as<Vector<std::uint16_t, 16>>(codes);
  const auto crossed = (pairs ^ pairs >> 4) & 0x00F0;
  const auto sorted = pairs ^ crossed ^ crossed << 4;
  const Bytes16 by_16 = __builtin_shufflevector(bits_as<Bytes16>(sorted), bits_as<Bytes16>(sorted >> 8), 0, 2, 4, 6, 8,
                                                10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  if constexpr (Held != Recoding::nibbles_by_8) return by_16;
  const auto words = bits_as<Vector<std::uint32_t, 16>>(by_16);
  return bits_as<Bytes16>(__builtin_shufflevector(words, words, 0, 2, 1, 3));
}

// For blocks that end with their codes, in 32-bit words.
template <Recoding Held>
void unpack_words(const FormatInfo& format, int codes_at, const std::byte* packed, int blocks, std::byte* out,
                  std::size_t stride) {
  constexpr int kSide = 4;
  for (const std::byte* end = packed + blocks * format.packed_block_bytes; packed < end;) {
    request_ahead(packed, codes_at * kPanelRows);
    const std::byte* block_end = packed + format.packed_block_bytes;
    for (packed += codes_at * kPanelRows; packed < block_end;
         packed += sizeof(Bytes16) * kPanelRows, out += sizeof(Bytes16)) {
      request_ahead(packed, sizeof(Bytes16) * kPanelRows);
      HOSTMOE_UNROLL
      for (int first = 0; first < kPanelRows; first += kSide) {
        Bytes16 rows[kSide];
        HOSTMOE_UNROLL
        for (int i = 0; i < kSide; ++i) rows[i] = load<Bytes16>(packed + 4 * (i * kPanelRows + first));
        transpose_squares<4>(rows);
        HOSTMOE_UNROLL
        for (int i = 0; i < kSide; ++i) store(out + (first + i) * stride, undo_recoding<Held>(rows[i]));
      }
    }
  }
}

// Returns eight codes, which fill as many bytes as each has bits. `slice` is a row's first word in their slice.
std::uint64_t dense_octet(const Encoding& encoding, const std::byte* slice, int octet) {
  const auto held = [slice](int at) { return std::to_integer<std::uint64_t>(slice[at / 4 * 4 * kPanelRows + at % 4]); };
  const int held_bits = encoding.recipe.bits;
  if (held_bits == 3) return held(octet) | held(octet + 4) << 8 | held(octet + 8) << 16;
  std::uint64_t codes = 0;
  for (int i = 0, column = 8 * octet; i < 8; ++i, ++column)
    codes |= (held_bits == 8 ? held(column) : held(column % 16) >> column / 16 * 4 & 15) << i * encoding.bits;
  return codes;
}

// For the codes that dense_codes_packer has packed.
void unpack_dense(const Encoding& encoding, const std::byte* packed, int blocks, std::byte* out, std::size_t stride) {
  for (int block = 0; block < blocks; ++block, packed += encoding.blocks->packed_block_bytes) {
    for (int octet = 0; octet < encoding.blocks->block_columns / 8; ++octet, out += encoding.bits) {
      const std::byte* slice = packed + (encoding.recipe.codes_at + octet / 4 * 4 * encoding.recipe.bits) * kPanelRows;
      for (int row = 0; row < kPanelRows; ++row) {
        const std::uint64_t codes = dense_octet(encoding, slice + 4 * row, octet % 4);
        std::memcpy(out + row * stride, &codes, encoding.bits);
      }
    }
  }
}

// Either several groups share a block, or a group has whole blocks, which all repeat its value.
template <int Width>
void gather(const Encoding& encoding, const std::byte* field, int groups, std::byte* out) {
  constexpr int kGroupBytes = Width * kPanelRows;
  const FormatInfo& format = *encoding.blocks;
  const bool is_panel_wide = format.panel_wide_bytes() > 0;
  const int in_block = std::max(format.block_columns / encoding.group_columns, 1);
  const std::size_t step =
      std::size_t{1} * std::max(encoding.group_columns / format.block_columns, 1) * format.packed_block_bytes;
  std::size_t at = 0;
  for (const std::byte* end = out + groups * kGroupBytes; out < end; at += step) {
    for (int part = 0; part < in_block; ++part, out += kGroupBytes) {
      if (!is_panel_wide) std::memcpy(out, field + at + part * kGroupBytes, kGroupBytes);
      for (int row = 0; is_panel_wide && row < kPanelRows; ++row) std::memcpy(out + row * Width, field + at, Width);
    }
  }
}

}  // namespace

void unpack_codes(const Encoding& encoding, const std::byte* packed, int blocks, std::byte* out, std::size_t stride) {
  const FormatInfo& format = *encoding.blocks;
  if (encoding.pack_codes != nullptr) return unpack_dense(encoding, packed, blocks, out, stride);
  const auto words = [&](auto unpack) { unpack(format, encoding.recipe.codes_at, packed, blocks, out, stride); };
  switch (encoding.recoding) {
    case Recoding::unsigned_bytes: return words(unpack_words<Recoding::unsigned_bytes>);
    case Recoding::nibbles_by_8: return words(unpack_words<Recoding::nibbles_by_8>);
    case Recoding::nibbles_by_16:
    case Recoding::awq: return words(unpack_words<Recoding::nibbles_by_16>);
    case Recoding::none: break;
  }
  if (format.code_width == 4) return words(unpack_words<Recoding::none>);
  // What is left has a slice of single bytes in each block, as FP8 does.
  packed += encoding.recipe.codes_at * kPanelRows;
  for (int block = 0; block < blocks; ++block, packed += format.packed_block_bytes, out += kSliceColumns) {
    unpack_field<1>(packed, kSliceColumns, out, stride);
    request_ahead(packed + kSliceColumns * kPanelRows, 1);
  }
}

void gather_scales(const Encoding& encoding, const std::byte* packed, int groups, std::byte* out) {
  const int width = scale_bytes(encoding.held_scale_type());
  const auto gather_of_width = width == 1 ? gather<1> : width == 2 ? gather<2> : gather<4>;
  gather_of_width(encoding, packed + encoding.recipe.scale_at * kPanelRows, groups, out);
}

// A block may keep a flag above a short zero point, and has made one of 8 bits signed.
void gather_zero_points(const Encoding& encoding, const std::byte* packed, int groups, std::byte* out) {
  gather<1>(encoding, packed + encoding.recipe.zero_point_at * kPanelRows, groups, out);
  std::transform(out, out + groups * kPanelRows, out, [bits = encoding.bits](std::byte held) {
    return bits < 8 ? held & ~(std::byte{0xFF} << bits) : held ^ std::byte{0x80};
  });
}

void transpose_groups(const std::byte* gathered, int groups, int width, std::byte* out) {
  const int row_bytes = groups * width;
  if (width == 1) unpack_field<1>(gathered, row_bytes, out, row_bytes);
  if (width == 2) unpack_field<2>(gathered, row_bytes, out, row_bytes);
  if (width == 4) unpack_field<4>(gathered, row_bytes, out, row_bytes);
}

}  // namespace hostmoe::kernels
