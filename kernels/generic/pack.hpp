// Interleaves source rows into a panel: once at load, or for each use in the in-place layout.
#pragma once

#include <iterator>
#include <utility>

#include "kernels/formats/layout.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::kernels {

template <class F, class Simd>
class Packer {
 public:
  // Missing rows and the rest of a last block are filled with zero bytes, which every format reads as 0.
  static void pack(const std::byte* source, std::size_t row_stride, int rows, int columns, std::byte* panel,
                   const std::byte* upcoming) {
    const std::size_t row_size = source_bytes<F>(columns);
    const std::size_t whole = rows == kPanelRows ? row_size / F::kBlockBytes : 0;
    interleave_blocks(source, row_stride, whole, panel, upcoming);
    for (std::size_t block = whole, at = whole * F::kBlockBytes; at < row_size; ++block, at += F::kBlockBytes) {
      const std::size_t present = row_size - at < F::kBlockBytes ? row_size - at : F::kBlockBytes;
      std::byte padded[kPanelRows * F::kBlockBytes] = {};
      for (int row = 0; row < rows; ++row) {
        __builtin_memcpy(padded + row * F::kBlockBytes, source + row * row_stride + at, present);
      }
      interleave_blocks(padded, F::kBlockBytes, 1, panel + block * kPackedBlockBytes<F>, upcoming);
    }
  }

 private:
  // The kernel that follows requests the other half, so that memory is busy during both: a sixth faster in place.
  static constexpr int kRequestedRows = kPanelRows / 2;

  template <std::size_t Index>
  static constexpr int kFieldOffset = [] {
    int offset = 0;
    for (std::size_t i = 0; i < Index; ++i) offset += F::kFields[i].width * F::kFields[i].count;
    return offset;
  }();

  [[gnu::noinline]] static void interleave_blocks(const std::byte* from, std::size_t stride, std::size_t blocks,
                                                  std::byte* to, const std::byte* upcoming) {
    constexpr int kRowBytes = kFieldOffset<std::size(F::kFields)>;
    static_assert(kRowBytes + kPanelWideBytes<F> == F::kBlockBytes, "the fields must cover the block");
    auto ahead = bits_as<std::uintptr_t>(upcoming);
    for (; blocks > 0; --blocks, from += F::kBlockBytes, to += kPackedBlockBytes<F>) {
      interleave_fields(from, stride, to, ahead, std::make_index_sequence<std::size(F::kFields)>());
      __builtin_memcpy(to + kRowBytes * kPanelRows, from + kRowBytes, kPanelWideBytes<F>);
      ahead += F::kBlockBytes * kRequestedRows;
    }
  }

  template <std::size_t... Index>
  HOSTMOE_INLINE static void interleave_fields(const std::byte* from, std::size_t stride, std::byte* to,
                                               std::uintptr_t ahead, std::index_sequence<Index...> /*fields*/) {
    (interleave_field<F::kFields[Index].width, F::kFields[Index].width * F::kFields[Index].count>(
         from + kFieldOffset<Index>, stride, to + kFieldOffset<Index> * kPanelRows,
         ahead + kFieldOffset<Index> * kRequestedRows),
     ...);
  }

  template <int Width, int Bytes>
  HOSTMOE_INLINE static void interleave_field(const std::byte* from, std::size_t stride, std::byte* to,
                                              std::uintptr_t ahead) {
    constexpr int kStrips = Bytes / 16 + (Bytes > 16 && Bytes % 16 > 1 ? 1 : 0);  // the last may overlap
    for (int strip = 0; strip < kStrips; ++strip) {
      const int offset = strip < Bytes / 16 ? 16 * strip : Bytes - 16;
      HOSTMOE_UNROLL
      for (int line = 0; line < 16 * kRequestedRows; line += kCacheLine)
        request_line(ahead + offset * kRequestedRows + line);
      interleave_strip<Width>(from + offset, stride, to + offset * kPanelRows);
    }
    for (int offset = 16 * kStrips; offset < Bytes; offset += Width) {
      request_line(ahead + offset * kRequestedRows);
      const std::byte* element = from + offset;
      HOSTMOE_UNROLL
      for (int row = 0; row < kPanelRows; ++row, element = opaque(element + stride)) {
        __builtin_memcpy(to + offset * kPanelRows + row * Width, element, Width);
      }
    }
  }

  // 16 bytes of each row. Words, which most fields are made of, take a square in each 128 bits of a vector.
  template <int Width>
  HOSTMOE_INLINE static void interleave_strip(const std::byte* from, std::size_t stride, std::byte* to) {
    constexpr int kSide = 16 / Width;
    constexpr int kRows = Width == 4 ? Simd::kLanes : kSide;
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += kRows) {
      if constexpr (Width == 4) {
        typename Simd::U32 words[kSide];
        HOSTMOE_UNROLL
        for (int i = 0; i < kSide; ++i, from = opaque(from + stride)) words[i] = Simd::load_quads(from, kSide * stride);
        from += (kRows - kSide) * stride;
        transpose_squares<Width>(words, to + row * Width, Width * kPanelRows);
      } else {
        transpose_square<Width>(from + row * stride, stride, to + row * Width, Width * kPanelRows);
      }
    }
  }
};

}  // namespace hostmoe::kernels
