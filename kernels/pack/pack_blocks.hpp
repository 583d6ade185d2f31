// Packs 16 rows of a format's blocks into a panel: the rows' first elements side by side, then their second ones, and
// so on, so that one vector load serves many rows. It only moves bytes. This happens once at load, or for each use in
// the in-place layout.
#pragma once

#include "kernels/pack/strips.hpp"

namespace hostmoe::kernels {

template <class F, class Simd>
class Packer {
 public:
  // Missing rows and the rest of a last block are filled with zero bytes, which every format reads as 0.
  static void pack(const std::byte* source, std::size_t row_stride, int rows, int columns, std::byte* panel,
                   Upcoming upcoming) {
    const std::size_t row_size = source_bytes<F>(columns);
    const std::size_t whole = rows == kPanelRows ? row_size / F::kBlockBytes : 0;
    interleave_blocks(source, row_stride, whole, panel, upcoming);
    for (std::size_t block = whole, at = whole * F::kBlockBytes; at < row_size; ++block, at += F::kBlockBytes) {
      const std::size_t present = row_size - at < F::kBlockBytes ? row_size - at : F::kBlockBytes;
      std::byte padded[kPanelRows * F::kBlockBytes] = {};
      for (int row = 0; row < rows; ++row) {
        __builtin_memcpy(padded + row * F::kBlockBytes, source + row * row_stride + at, present);
      }
      interleave_blocks(padded, F::kBlockBytes, 1, panel + block * kPackedBlockBytes<F>, {});
    }
  }

  // Packs one block of all rows, and advances the requests kRequestsInBlock times.
  HOSTMOE_INLINE static void interleave_block(const std::byte* from, std::size_t stride, std::byte* to,
                                              auto& requests) {
    if constexpr (kNarrowBytes > 0) requests.advance();
    for (int at = 0; at < kNarrowBytes; at += 2 * kStripBytes) {
      interleave_narrow_strips<Simd, kFirst.width>(from + at, stride, to + at * kPanelRows);
    }
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += Simd::kLanes) {
      if constexpr (kNarrowBytes == 0) requests.advance();
      interleave_from<kNarrowBytes>({from + row * stride, stride}, to, row);
    }
    __builtin_memcpy(to + kRowBytes * kPanelRows, from + kRowBytes, kPanelWideBytes<F>);
  }

 private:
  static constexpr int kRowBytes = F::kBlockBytes - kPanelWideBytes<F>;

  // The width of the element that begins at an offset.
  static constexpr int width_at(int offset) {
    for (const Field field : F::kFields) {
      if (offset < field.width * field.count) return field.width;
      offset -= field.width * field.count;
    }
    return 0;
  }
  static_assert(width_at(kRowBytes - 1) > 0 && width_at(kRowBytes) == 0, "the fields must cover the block");

  // In a short block the longer loads cross too many cache lines to gain.
  static constexpr bool takes_two_strips(int offset) {
    for (int at = offset; at < offset + 2 * kStripBytes; at += 4) {
      if (width_at(at) != 4) return false;
    }
    return kBlockSlices<F> > 1 && requires { Simd::load_strip_pairs; };
  }

  // A block that begins with many narrow elements has those transposed at their own width. The rest goes by words.
  static constexpr Field kFirst = F::kFields[0];
  static constexpr int kNarrowBytes =
      kFirst.width < 4 ? kFirst.width * kFirst.count / (2 * kStripBytes) * 2 * kStripBytes : 0;

  static constexpr int kRequestsInBlock = kNarrowBytes > 0 ? 1 : kPanelRows / Simd::kLanes;

  [[gnu::noinline]] static void interleave_blocks(const std::byte* from, std::size_t stride, std::size_t blocks,
                                                  std::byte* to, Upcoming upcoming) {
    Requests requests(upcoming, blocks * kRequestsInBlock);
    for (; blocks > 0; --blocks, from = opaque(from + F::kBlockBytes), to += kPackedBlockBytes<F>) {
      interleave_block(from, stride, to, requests);
    }
  }

  // Takes the strip that begins at the offset, or earlier if it would leave the block, and then those after it.
  template <int Offset>
  HOSTMOE_INLINE static void interleave_from(const SourceRows<Simd>& from, std::byte* to, int row) {
    if constexpr (takes_two_strips(Offset)) {
      const auto strips = from.two_strips(Offset);
      HOSTMOE_UNROLL
      for (int word = 0; word < 2 * kStripWords; ++word)
        store(to + (Offset + 4 * word) * kPanelRows + 4 * row, strips.at[word / kStripWords].at[word % kStripWords]);
      interleave_from<Offset + 2 * kStripBytes>(from, to, row);
    } else if constexpr (Offset < kRowBytes) {
      constexpr int kExcess = Offset + kStripBytes > kRowBytes ? Offset + kStripBytes - kRowBytes : 0;
      constexpr int kStart = Offset - (width_at(Offset) == 4 ? (kExcess + 3) / 4 * 4 : kExcess);
      static_assert(kStart >= 0);
      store_from<kStart, Offset>(from.strip(kStart), from, to, row);
    }
  }

  // Stores elements for as long as each lies within one of the strip's words. The compiler drops the shuffles of words
  // that are not used.
  template <int Start, int Offset>
  HOSTMOE_INLINE static void store_from(const StripWords<Simd>& words, const SourceRows<Simd>& from, std::byte* to,
                                        int row) {
    constexpr int kWidth = width_at(Offset);
    constexpr int kInStrip = Offset - Start;
    if constexpr (kWidth == 0 || kInStrip >= kStripBytes || kInStrip % 4 + kWidth > 4) {
      interleave_from<Offset>(from, to, row);
    } else {
      const auto elements = words.at[kInStrip / 4] >> kInStrip % 4 * 8;
      std::byte* out = to + Offset * kPanelRows + row * kWidth;
      if constexpr (kWidth == 4) {
        store(out, elements);
      } else if constexpr (kWidth == 2) {
        store(out, __builtin_convertvector(elements, Vector<std::uint16_t, 2 * Simd::kLanes>));
      } else {
        Simd::store_i8(reinterpret_cast<std::int8_t*>(out), bits_as<typename Simd::I32>(elements));
      }
      store_from<Start, Offset + kWidth>(words, from, to, row);
    }
  }
};

}  // namespace hostmoe::kernels
