// The feed (see walk.hpp) for loose codes: those that a source keeps apart from their scales, as safetensors do. Like
// row_feed.hpp, it packs each block as the kernel comes to it. The scales are few and come in many layouts, so the
// source packs those beforehand. Only 4-bit codes go this way: arithmetic limits FP8, which would gain nothing.
#pragma once

#include "kernels/multiply/walk.hpp"
#include "kernels/pack/pack_codes.hpp"

namespace hostmoe::kernels {

// The feed for one panel's codes.
template <LooseFormat F, class Simd>
class LooseFeed {
  static constexpr int kScaleBytes = F::kCodesAt * kPanelRows;  // of all rows, with their zero points
  static constexpr int kCodeBytes = F::kBlockColumns / 2;       // of one row
  static_assert(F::kCodesAt + kCodeBytes == F::kBlockBytes);

  // The codes begin a cache line, since a store that crosses one is slow to load again.
  static constexpr int kCodesInRoom = (kScaleBytes + kCacheLine - 1) / kCacheLine * kCacheLine;

 public:
  struct Room {
    alignas(kCacheLine) std::byte bytes[kCodesInRoom + kCodeBytes * kPanelRows];
  };

  // A copy of the scales would be loaded in other pieces than it was stored in, which stalls the core.
  static constexpr bool kPacksScales = false;

  HOSTMOE_INLINE explicit LooseFeed(const Product& product)
      : next_(product.loose.first),
        stride_(product.loose.stride),
        upcoming_row_(bits_as<std::uintptr_t>(product.upcoming)),
        row_bytes_(product.columns / 2),
        scale_requests_(product.loose.upcoming_scales, product.columns / F::kBlockColumns) {}

  HOSTMOE_INLINE const std::byte* open(const std::byte* /*with_scales*/, Room& room) {
    scale_requests_.advance();
    HOSTMOE_UNROLL
    for (int at = 0; at < kCodeBytes; at += kStripBytes)
      CodePacker<Simd>::template pack_strip<F::kRecoding>(next_ + at, stride_,
                                                          room.bytes + kCodesInRoom + at * kPanelRows);
    next_ = opaque(next_ + kCodeBytes);
    return room.bytes + (kCodesInRoom - kScaleBytes);
  }

  // Requests a slice's worth of the next panel's codes, in two streams. They go from row to row, since another matrix's
  // rows may lie between. Requesting two panels ahead, or into L1, gains nothing.
  template <class, int BraidSlices>
  HOSTMOE_INLINE void begin_slice(int /*slice*/) {
    static_assert(BraidSlices == 1);
    constexpr int kShare = kPanelRows / 2 * kCodeBytes / kBlockSlices<F>;
    HOSTMOE_UNROLL
    for (int offset = 0; offset < kShare; offset += kCacheLine) {
      request_line(upcoming_row_ + in_row_ + offset);
      request_line(upcoming_row_ + in_row_ + offset + kPanelRows / 2 * stride_);
    }
    in_row_ += kShare;
    if (in_row_ >= row_bytes_) {
      in_row_ -= row_bytes_;
      upcoming_row_ += stride_;
    }
  }

 private:
  const std::byte* next_;
  std::size_t stride_;
  std::uintptr_t upcoming_row_;
  std::size_t row_bytes_;
  std::size_t in_row_ = 0;
  Requests scale_requests_;
};

template <class F, class Simd, class Kernel, int Tokens>
void multiply_loose(const Product& product) {
  LooseFeed<F, Simd> feed(product);
  direct_pass<Kernel, Tokens>(product.tokens, product.weights, StageInputs(product, 0, product.columns), 0,
                              product.sums, &feed);
}

}  // namespace hostmoe::kernels
