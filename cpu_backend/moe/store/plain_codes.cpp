#include "cpu_backend/moe/store/plain_codes.hpp"

#include "kernels/formats/unpack_field.hpp"

namespace hostmoe::moe {
namespace {

using namespace kernels;

// Two neighbouring bytes hold two neighbouring columns, and the two that are 8 or 16 further on.
template <Recoding Held>
HOSTMOE_INLINE Bytes16 plain(Bytes16 codes) {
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

template <Recoding Held>
void make_plain(std::byte* rows, std::size_t stride, std::size_t bytes) {
  for (std::byte* row = rows; row < rows + kPanelRows * stride; row += stride) {
    for (std::size_t at = 0; at < bytes; at += sizeof(Bytes16)) store(row + at, plain<Held>(load<Bytes16>(row + at)));
  }
}

}  // namespace

void unpack_plain_codes(const FormatInfo& format, const sources::Planes& planes, const std::byte* packed, int blocks,
                        std::byte* out, std::size_t stride) {
  const int bytes = format.block_columns * planes.bits / 8;
  packed += planes.codes_at * kPanelRows;
  for (int block = 0; block < blocks; ++block, packed += format.packed_block_bytes) {
    format.code_width == 1 ? unpack_field<1>(packed, bytes, out + block * bytes, stride)
                           : unpack_field<4>(packed, bytes, out + block * bytes, stride);
  }
  const std::size_t row_size = std::size_t{1} * blocks * bytes;
  switch (planes.recoding) {
    case Recoding::none: return;
    case Recoding::unsigned_bytes: return make_plain<Recoding::unsigned_bytes>(out, stride, row_size);
    case Recoding::nibbles_by_8: return make_plain<Recoding::nibbles_by_8>(out, stride, row_size);
    case Recoding::nibbles_by_16:
    case Recoding::awq: return make_plain<Recoding::nibbles_by_16>(out, stride, row_size);
  }
}

}  // namespace hostmoe::moe
