// Packs loose codes: those that a source keeps apart from their scales, and perhaps transposed, as safetensors do. They
// go straight to their places in a format's panels, and the source adds the scales itself.
#pragma once

#include "kernels/pack/strips.hpp"

namespace hostmoe::kernels {

template <class Simd>
class CodePacker {
 public:
  static void pack(const LooseCodes& codes, std::byte* out, Upcoming upcoming) {
    using enum Recoding;
    if (codes.field_width == 1) return pack_as<1, none>(codes, out, upcoming);
    if (codes.field_width == 2) return pack_as<2, none>(codes, out, upcoming);
    switch (codes.recoding) {
      case none: return pack_as<4, none>(codes, out, upcoming);
      case unsigned_bytes: return pack_as<4, unsigned_bytes>(codes, out, upcoming);
      case nibbles_by_8: return pack_as<4, nibbles_by_8>(codes, out, upcoming);
      case nibbles_by_16: return pack_as<4, nibbles_by_16>(codes, out, upcoming);
      case awq: return pack_awq(codes, out);
    }
  }

  // Packs one strip of a panel's rows into a field of words.
  template <Recoding How>
  HOSTMOE_INLINE static void pack_strip(const std::byte* from, std::size_t stride, std::byte* to) {
    HOSTMOE_UNROLL
    for (int row = 0; row < kPanelRows; row += Simd::kLanes)
      store_words<How>(SourceRows<Simd>(from + row * stride, stride).strip(0), to + 4 * row);
  }

 private:
  using U32 = typename Simd::U32;
  using Words = StripWords<Simd>;

  // What the fast paths leave, which is partial panels and blocks and unusual strides, goes block by block through a
  // padded copy.
  template <int Width, Recoding How>
  static void pack_as(const LooseCodes& codes, std::byte* out, Upcoming upcoming) {
    const int panels = codes.rows / kPanelRows;
    int blocks = codes.row_bytes / codes.block_bytes;
    if (codes.element_stride == static_cast<std::size_t>(codes.element_bytes)) {
      if (panels > 0) pack_rows<Width, How>(codes, codes.first, codes.row_stride, blocks, out, upcoming);
    } else if (!pack_transposed<Width, How>(codes, panels, blocks, out)) {
      blocks = 0;
    }
    for (int panel = 0; panel * kPanelRows < codes.rows; ++panel) {
      for (int block = panel < panels ? blocks : 0; block * codes.block_bytes < codes.row_bytes; ++block) {
        std::byte padded[kPanelRows * kLongestBlock] = {};
        copy_block(codes, panel, block, padded);
        pack_rows<Width, How>(codes, padded, kLongestBlock, 1,
                              out + panel * codes.panel_bytes + block * codes.packed_block_bytes, {});
      }
    }
  }

  static constexpr int kLongestBlock = kSliceColumns * sizeof(float);

  static void copy_block(const LooseCodes& codes, int panel, int block, std::byte* padded) {
    const int first = block * codes.block_bytes;
    for (int row = panel * kPanelRows; row < codes.rows && row < (panel + 1) * kPanelRows; ++row) {
      const std::byte* element =
          codes.first + row * codes.row_stride + first / codes.element_bytes * codes.element_stride;
      std::byte* to = padded + row % kPanelRows * kLongestBlock;
      for (int at = 0; at < codes.block_bytes && first + at < codes.row_bytes; element += codes.element_stride) {
        if (codes.element_bytes == 4) {
          __builtin_memcpy(to + at, element, 4);
        } else {
          to[at] = element[0];
          to[at + codes.element_bytes - 1] = element[codes.element_bytes - 1];
        }
        at += codes.element_bytes;
      }
    }
  }

  template <int Width, Recoding How>
  [[gnu::noinline]] static void pack_rows(const LooseCodes& codes, const std::byte* from, std::size_t stride,
                                          int blocks, std::byte* to, Upcoming upcoming) {
    constexpr int kStepBytes = Width == 4 ? kStripBytes : 2 * kStripBytes;
    const int steps = codes.block_bytes / kStepBytes;
    const std::size_t gap = codes.packed_block_bytes - codes.block_bytes * kPanelRows;
    Requests requests(upcoming, std::size_t{1} * blocks * steps);
    for (; blocks > 0; --blocks, to += gap) {
      for (int step = 0; step < steps; ++step, from = opaque(from + kStepBytes), to += kStepBytes * kPanelRows) {
        requests.advance();
        if constexpr (Width == 4) {
          pack_strip<How>(from, stride, to);
        } else {
          interleave_narrow_strips<Simd, Width>(from, stride, to);
        }
      }
    }
  }

  // Returns false for strides that have no fast path.
  template <int Width, Recoding How>
  static bool pack_transposed(const LooseCodes& codes, int panels, int blocks, std::byte* out) {
    const auto take = [&]<int ElementBytes, int RowStep>() {
      if (codes.element_bytes != ElementBytes || codes.row_stride != std::size_t{RowStep} * ElementBytes) return false;
      pack_lines<Width, How, ElementBytes, RowStep>(codes, panels, blocks, out);
      return true;
    };
    if constexpr (Width == 4 && How == Recoding::none) {
      if (take.template operator()<2, 1>() || take.template operator()<2, 2>()) return true;
    }
    if constexpr (Width == 4) {
      if (take.template operator()<1, 1>()) return true;
    }
    return take.template operator()<Width, 1>();
  }

  // In a transposed matrix, only a line is contiguous: the same element of all rows. So each line is read once for all
  // panels. No hardware prefetcher follows the stride from line to line, so this requests the coming ones itself.
  template <int Width, Recoding How, int ElementBytes, int RowStep>
  [[gnu::noinline]] static void pack_lines(const LooseCodes& codes, int panels, int blocks, std::byte* to) {
    constexpr int kStripLines = kStripBytes / ElementBytes;
    constexpr int kPanelBytes = kPanelRows * RowStep * ElementBytes;  // in a line
    constexpr int kBytesAhead = 4096;                                 // This keeps all of a core's miss buffers busy.
    const std::size_t stride = codes.element_stride;
    const std::size_t panel_bytes = codes.panel_bytes;
    const int line_bytes = panels * kPanelBytes;
    const std::size_t ahead = kBytesAhead / (line_bytes + kCacheLine) * stride;
    const std::byte* lines = codes.first;
    for (; blocks > 0; --blocks, to += codes.packed_block_bytes) {
      for (int at = 0; at < codes.block_bytes; at += kStripBytes, lines += kStripLines * stride) {
        for (int line = 0; line < kStripLines; ++line) {
          const std::uintptr_t first = bits_as<std::uintptr_t>(lines) + ahead + line * stride;
          for (std::uintptr_t address = first & -kCacheLine; address < first + line_bytes; address += kCacheLine)
            request_line(address);
        }
        for (int panel = 0; panel < panels; ++panel) {
          pack_strip_of_lines<Width, How, ElementBytes, RowStep>(lines + panel * kPanelBytes, stride,
                                                                 to + panel * panel_bytes + at * kPanelRows);
        }
      }
    }
  }

  template <int Width, Recoding How, int ElementBytes, int RowStep>
  HOSTMOE_INLINE static void pack_strip_of_lines(const std::byte* from, std::size_t stride, std::byte* to) {
    if constexpr (Width < 4) {
      HOSTMOE_UNROLL
      for (int at = 0; at < kStripBytes; at += Width, from += stride)
        __builtin_memcpy(to + at * kPanelRows, from, std::size_t{Width} * kPanelRows);
    } else {
      HOSTMOE_UNROLL
      for (int row = 0; row < kPanelRows; row += Simd::kLanes) {
        Words words;
        const std::byte* line = from + row * RowStep * ElementBytes;
        HOSTMOE_UNROLL
        for (int i = 0; i < kStripWords; ++i, line = opaque(line + 4 / ElementBytes * stride))
          words.at[i] = word_of_lines<ElementBytes, RowStep>(line, stride);
        store_words<How>(words, to + 4 * row);
      }
    }
  }

  // A word of AWQ's holds one column of eight rows. Two columns are joined into a line of bytes, and packed as one.
  [[gnu::noinline]] static void pack_awq(const LooseCodes& codes, std::byte* to) {
    constexpr std::size_t kLinesAhead = std::size_t{2} * kSliceColumns;
    const std::size_t stride = codes.element_stride;
    const int rows = codes.rows;
    const std::byte* lines = codes.first;
    for (int blocks = codes.row_bytes / codes.block_bytes; blocks > 0; --blocks, to += codes.packed_block_bytes) {
      for (int at = 0; at < codes.block_bytes; at += kStripBytes, lines += kSliceColumns * stride) {
        for (int line = 0; line < kSliceColumns; ++line)
          request_line(bits_as<std::uintptr_t>(lines) + (kLinesAhead + line) * stride);
        for (int row = 0; row < rows; row += kPanelRows) {
          const auto nibbles_of = [&](int column) {
            const std::byte* from = lines + column * stride + row / 2;
            const std::uint64_t words =
                row + kPanelRows <= rows ? load<std::uint64_t>(from) : load<std::uint32_t>(from);
            return bits_as<Bytes16>(Vector<std::uint64_t, 16>{words, 0});
          };
          Bytes16 paired[kStripBytes];
          for (int column = 0; column < kStripBytes; ++column) {
            const Bytes16 low = nibbles_of(column);
            const Bytes16 high = nibbles_of(column + kStripBytes);
            paired[column] = in_awq_row_order(zip<1, 0>((low & 15) | high << 4, low >> 4 | (high & 0xF0)));
          }
          pack_strip_of_lines<4, Recoding::none, 1, 1>(reinterpret_cast<const std::byte*>(paired), sizeof(Bytes16),
                                                       to + row / kPanelRows * codes.panel_bytes + at * kPanelRows);
        }
      }
    }
  }

  template <int ElementBytes, int RowStep>
  HOSTMOE_INLINE static U32 word_of_lines(const std::byte* line, std::size_t stride) {
    if constexpr (ElementBytes == 4) {
      return load<U32>(line);
    } else if constexpr (RowStep == 2) {
      // The second load begins an element early, so neither leaves the matrix.
      return (load<U32>(line) & 0xFFFF) | (load<U32>(line + stride - 2) & 0xFFFF0000);
    } else if constexpr (ElementBytes == 2) {
      return Simd::load_u16(line) | Simd::load_u16(line + stride) << 16;
    } else {
      U32 word{};
      HOSTMOE_UNROLL
      for (int i = 0; i < 4; ++i) word |= bits_as<U32>(Simd::load_u8(line + i * stride)) << 8 * i;
      return word;
    }
  }

  template <Recoding How>
  HOSTMOE_INLINE static void store_words(const Words& words, std::byte* to) {
    constexpr int kWordStride = 4 * kPanelRows;
    if constexpr (How == Recoding::none || How == Recoding::unsigned_bytes) {
      constexpr std::uint32_t kFlipped = How == Recoding::none ? 0 : 0x80808080;
      HOSTMOE_UNROLL
      for (int i = 0; i < kStripWords; ++i) store(to + i * kWordStride, words.at[i] ^ kFlipped);
    } else {
      store_paired(words.at[0], words.at[How == Recoding::nibbles_by_8 ? 1 : 2], to);
      store_paired(words.at[How == Recoding::nibbles_by_8 ? 2 : 1], words.at[3], to + 2 * kWordStride);
    }
  }

  // Each lane has eight nibbles in order. Byte j of the two words that are stored gets nibble j of both.
  HOSTMOE_INLINE static void store_paired(U32 low, U32 high, std::byte* to) {
    using Bytes = Vector<std::uint8_t, sizeof(U32)>;
    const U32 exchanged = (low >> 4 ^ high) & 0x0F0F0F0F;
    const auto even = bits_as<Bytes>(low ^ exchanged << 4);
    const auto odd = bits_as<Bytes>(high ^ exchanged);
    const auto first_rows = bits_as<typename Simd::F32>(zip<1, 0>(even, odd));
    const auto last_rows = bits_as<typename Simd::F32>(zip<1, 1>(even, odd));
    store(to, unzip_words<0>(first_rows, last_rows));
    store(to + 4 * kPanelRows, unzip_words<1>(first_rows, last_rows));
  }
};

}  // namespace hostmoe::kernels
