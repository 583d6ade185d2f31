// Packing is transposing, and these are the steps of it that pack_blocks.hpp and pack_codes.hpp share. Each takes 16 or
// 32 bytes from each of a panel's rows, and puts their elements in the panel's order.
#pragma once

#include "kernels/formats/layout.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::kernels {

// A strip is this many bytes of each row: what a CPU can shuffle in one instruction.
inline constexpr int kStripBytes = 16;
inline constexpr int kStripWords = kStripBytes / 4;

// Requests what is upcoming in even shares over some steps.
class Requests {
 public:
  HOSTMOE_INLINE Requests(Upcoming upcoming, std::size_t steps)
      : next_(bits_as<std::uintptr_t>(upcoming.first)), due_(next_), share_(steps > 0 ? upcoming.bytes / steps : 0) {}

  HOSTMOE_INLINE void advance() {
    for (due_ += share_; next_ < due_; next_ += kCacheLine) request_line(next_);
  }

 private:
  std::uintptr_t next_;
  std::uintptr_t due_;
  std::size_t share_;
};

// The four words of a strip, for one vector of rows.
template <class Simd>
struct StripWords {
  typename Simd::U32 at[kStripWords];
};

// One vector of a source's rows. The pointers are opaque, so that a strip's offset becomes part of each load. GCC would
// otherwise compute every sum of a stride and an offset before the loop, and keep them on the stack.
template <class Simd>
class SourceRows {
 public:
  HOSTMOE_INLINE SourceRows(const std::byte* first, std::size_t stride) : quad_stride_(opaque(kStripWords * stride)) {
    HOSTMOE_UNROLL
    for (int i = 0; i < kStripWords; ++i) rows_[i] = opaque(i == 0 ? first : rows_[i - 1] + stride);
  }

  [[nodiscard]] HOSTMOE_INLINE StripWords<Simd> strip(int offset) const {
    StripWords<Simd> words;
    const std::size_t quad_stride = opaque(quad_stride_);
    HOSTMOE_UNROLL
    for (int i = 0; i < kStripWords; ++i) words.at[i] = Simd::load_quads(rows_[i] + offset, quad_stride);
    transpose_squares<4>(words.at);
    return words;
  }

  // Takes half as many loads as two single strips do. Only traits with load_strip_pairs have it.
  [[nodiscard]] HOSTMOE_INLINE Several<StripWords<Simd>, 2> two_strips(int offset) const {
    Several<StripWords<Simd>, 2> words;
    const std::size_t quad_stride = opaque(quad_stride_);
    HOSTMOE_UNROLL
    for (int i = 0; i < kStripWords; ++i)
      Simd::load_strip_pairs(rows_[i] + offset, quad_stride, words.at[0].at[i], words.at[1].at[i]);
    transpose_squares<4>(words.at[0].at);
    transpose_squares<4>(words.at[1].at);
    return words;
  }

 private:
  const std::byte* rows_[kStripWords];
  std::size_t quad_stride_;
};

// Two strips of elements that are narrower than words. Where a vector holds both, they take half the shuffles.
template <class Simd, int Width>
HOSTMOE_INLINE void interleave_narrow_strips(const std::byte* from, std::size_t stride, std::byte* to) {
  constexpr int kSide = kStripBytes / Width;
  constexpr int kAtOnce = Simd::kLanes >= 8 ? 2 : 1;
  using Bytes = Vector<std::uint8_t, kAtOnce * kStripBytes>;
  for (int strip = 0; strip < 2; strip += kAtOnce) {
    for (int row = 0; row < kPanelRows; row += kSide) {
      Bytes lines[kSide];
      const std::byte* line = from + row * stride + strip * kStripBytes;
      HOSTMOE_UNROLL
      for (int i = 0; i < kSide; ++i, line = opaque(line + stride)) __builtin_memcpy(&lines[i], line, sizeof(Bytes));
      transpose_squares<Width>(lines);
      std::byte* out = to + strip * kStripBytes * kPanelRows + row * Width;
      HOSTMOE_UNROLL
      for (int i = 0; i < kSide; ++i, out += Width * kPanelRows) {
        store(out, strip_of<0>(lines[i]));
        if constexpr (kAtOnce == 2) store(out + kStripBytes * kPanelRows, strip_of<1>(lines[i]));
      }
    }
  }
}

}  // namespace hostmoe::kernels
