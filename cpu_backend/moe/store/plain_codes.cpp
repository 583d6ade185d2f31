#include "cpu_backend/moe/store/plain_codes.hpp"

#include <cstring>

#include "kernels/formats/unpack_field.hpp"

namespace hostmoe::moe {
namespace {

using namespace kernels;

// Two neighbouring bytes hold two neighbouring columns, and the two that are 8 or 16 further on.
template <Recoding Held>
HOSTMOE_INLINE Bytes16 plain(Bytes16 codes) {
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

// The codes are made plain while they are in registers.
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
        for (int i = 0; i < kSide; ++i) store(out + (first + i) * stride, plain<Held>(rows[i]));
      }
    }
  }
}

// Eight codes fill as many bytes as each has bits. `slice` is the first of a row's words for their slice.
std::uint64_t dense_octet(const sources::Planes& planes, const std::byte* slice, int octet) {
  const auto held = [slice](int at) { return std::to_integer<std::uint64_t>(slice[at / 4 * 4 * kPanelRows + at % 4]); };
  if (planes.held_bits == 3) return held(octet) | held(octet + 4) << 8 | held(octet + 8) << 16;
  std::uint64_t codes = 0;
  for (int i = 0, column = 8 * octet; i < 8; ++i, ++column)
    codes |= (planes.held_bits == 8 ? held(column) : held(column % 16) >> column / 16 * 4 & 15) << i * planes.bits;
  return codes;
}

// For codes that cross the ends of bytes in the checkpoint, or that are held in more bits than they have.
void unpack_dense(const FormatInfo& format, const sources::Planes& planes, const std::byte* packed, int blocks,
                  std::byte* out, std::size_t stride) {
  for (int block = 0; block < blocks; ++block, packed += format.packed_block_bytes) {
    for (int octet = 0; octet < format.block_columns / 8; ++octet, out += planes.bits) {
      const std::byte* slice = packed + (planes.codes_at + octet / 4 * 4 * planes.held_bits) * kPanelRows;
      for (int row = 0; row < kPanelRows; ++row) {
        const std::uint64_t codes = dense_octet(planes, slice + 4 * row, octet % 4);
        std::memcpy(out + row * stride, &codes, planes.bits);
      }
    }
  }
}

}  // namespace

void unpack_plain_codes(const FormatInfo& format, const sources::Planes& planes, const std::byte* packed, int blocks,
                        std::byte* out, std::size_t stride) {
  if (planes.bits == 3 || planes.bits != planes.held_bits)
    return unpack_dense(format, planes, packed, blocks, out, stride);
  const auto words = [&](auto unpack) { unpack(format, planes.codes_at, packed, blocks, out, stride); };
  switch (planes.recoding) {
    case Recoding::unsigned_bytes: return words(unpack_words<Recoding::unsigned_bytes>);
    case Recoding::nibbles_by_8: return words(unpack_words<Recoding::nibbles_by_8>);
    case Recoding::nibbles_by_16:
    case Recoding::awq: return words(unpack_words<Recoding::nibbles_by_16>);
    case Recoding::none: break;
  }
  if (!format.is_float) return words(unpack_words<Recoding::none>);
  // Only FP8 is left, whose blocks begin with their codes.
  for (int block = 0; block < blocks; ++block, packed += format.packed_block_bytes, out += kSliceColumns) {
    unpack_field<1>(packed, kSliceColumns, out, stride);
    request_ahead(packed + kSliceColumns * kPanelRows, 1);
  }
}

}  // namespace hostmoe::moe
