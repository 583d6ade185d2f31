// Packs codes in the rarer arrangements, which KernelTable::pack_codes does not know.
#include "kernels/formats/mxfp4.hpp"
#include "kernels/planes/encodings.hpp"

namespace hostmoe::kernels {
namespace {

// A quad is one word of each of four rows. The 32 codes of a slice fill as many words as each has bits.
using Quad = Vector<std::uint32_t, 16>;
constexpr int kQuadRows = 4;

// Requests one of so many even shares of what is upcoming.
HOSTMOE_INLINE void request_share(Upcoming upcoming, int share, int shares) {
  const std::size_t each = upcoming.bytes / shares;
  for (std::size_t at = 0; at < each; at += kCacheLine)
    request_line(bits_as<std::uintptr_t>(upcoming.first) + share * each + at);
}

template <int Bits>
HOSTMOE_INLINE Quad field_of(const Quad* slice, int index) {
  const int shift = index * Bits % 32;
  Quad field = slice[index * Bits / 32] >> shift;
  if (shift + Bits > 32) field |= slice[index * Bits / 32 + 1] << (32 - shift);
  return field & ((1 << Bits) - 1);
}

template <int Bits, int HeldBits>
HOSTMOE_INLINE Quad held_byte(const Quad* slice, int index) {
  if constexpr (HeldBits == 3) return field_of<8>(slice, index % 4 * 3 + index / 4);
  if constexpr (HeldBits == 4) return field_of<Bits>(slice, index) | field_of<Bits>(slice, index + 16) << 4;
  return field_of<Bits>(slice, index);
}

// Packs the slice that begins at `from`, for up to a panel of rows. Missing rows become zeros.
template <int Bits, int HeldBits>
HOSTMOE_INLINE void pack_slice(const std::byte* from, std::size_t row_stride, std::size_t word_stride, int rows,
                               std::byte* out) {
  for (int first = 0; first < kPanelRows; first += kQuadRows) {
    Quad slice[Bits] = {};
    const bool lie_together = row_stride == 4 && first + kQuadRows <= rows;
    HOSTMOE_UNROLL
    for (int word = 0; word < Bits; ++word) {
      const auto of_row = [&](int row) {
        return row < rows ? load<std::uint32_t>(from + row * row_stride + word * word_stride) : 0;
      };
      slice[word] = lie_together ? load<Quad>(from + first * row_stride + word * word_stride)
                                 : Quad{of_row(first), of_row(first + 1), of_row(first + 2), of_row(first + 3)};
    }
    HOSTMOE_UNROLL
    for (int word = 0; word < HeldBits; ++word) {
      Quad held{};
      HOSTMOE_UNROLL
      for (int byte = 0; byte < 4; ++byte) held |= held_byte<Bits, HeldBits>(slice, 4 * word + byte) << 8 * byte;
      store(out + 4 * (word * kPanelRows + first), held);
    }
  }
}

// The slices are the outer loop, since a transposed matrix has one word of all rows together.
template <int Bits, int HeldBits>
void pack_dense(const LooseCodes& codes, std::byte* out, Upcoming upcoming) {
  constexpr int kSlicesAhead = 4;
  const int slices = codes.row_bytes / (4 * Bits);
  const int in_block = codes.block_bytes / (4 * Bits);
  const std::size_t slice_stride = Bits * codes.element_stride;
  const bool is_transposed = codes.element_stride > codes.row_stride;
  for (int slice = 0; slice < slices; ++slice) {
    const std::byte* from = codes.first + slice * slice_stride;
    if (!is_transposed) request_share(upcoming, slice, slices);
    for (int word = 0; is_transposed && word < Bits; ++word) {
      const std::uintptr_t line = bits_as<std::uintptr_t>(from) + (kSlicesAhead * Bits + word) * codes.element_stride;
      for (std::size_t at = 0; at < codes.rows * codes.row_stride; at += kCacheLine) request_line(line + at);
    }
    std::byte* to = out + slice / in_block * codes.packed_block_bytes + slice % in_block * 4 * HeldBits * kPanelRows;
    for (int row = 0; row < codes.rows; row += kPanelRows) {
      pack_slice<Bits, HeldBits>(from + row * codes.row_stride, codes.row_stride, codes.element_stride,
                                 codes.rows - row, to + row / kPanelRows * codes.panel_bytes);
    }
  }
}

}  // namespace

CodesPacker dense_codes_packer(int bits, int held_bits) {
  switch (bits) {
    case 2: return pack_dense<2, 4>;
    case 3: return held_bits == 3 ? pack_dense<3, 3> : pack_dense<3, 4>;
    case 5: return pack_dense<5, 8>;
    case 6: return pack_dense<6, 8>;
    default: return pack_dense<7, 8>;
  }
}

void pack_ordered_mxfp4(const LooseCodes& blocks, std::byte* out, Upcoming upcoming) {
  const int count = blocks.row_bytes / blocks.block_bytes;
  for (int block = 0; block < count; ++block, out += blocks.packed_block_bytes) {
    const std::byte* from = blocks.first + block * Mxfp4Format::kBlockBytes;
    request_share(upcoming, block, count);
    for (int row = 0; row < kPanelRows; ++row)
      out[row] = row < blocks.rows ? from[row * blocks.row_stride] : std::byte{};
    pack_slice<4, 4>(from + 1, blocks.row_stride, 4, blocks.rows, out + kPanelRows);
  }
}

}  // namespace hostmoe::kernels
