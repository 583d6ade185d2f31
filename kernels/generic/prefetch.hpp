// Requests weights from memory while earlier ones are multiplied.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// While one window of a few panels is multiplied, requests the next as several streams at once. A core gets a tenth
// more from memory that way than by running ahead in a single stream. Only two advance at a time, which keeps the
// bursts short. The template's argument only gives each target a copy of its own.
template <class Simd>
class Prefetcher {
 public:
  // Each panel is read `passes` times, and the requests are spread over them all.
  HOSTMOE_INLINE Prefetcher(const Product& product, int passes)
      : product_(&product),
        pace_((kFullPace + passes - 1) / passes),
        is_wide_(product.prefetch == Prefetch::eight_streams) {
    const std::size_t streams = is_wide_ ? 8 : 2;
    while (window_panels_ * product.panel_bytes < streams * kShortestStream && 2 * window_panels_ <= product.panels) {
      window_panels_ *= 2;
    }
    stream_bytes_ = window_panels_ * product.panel_bytes / 8 * (is_wide_ ? 1 : 4);
  }

  HOSTMOE_INLINE void begin_panel(int panel) {
    if ((panel & (window_panels_ - 1)) != 0) return;
    const int next = panel + window_panels_;
    pair_offset_ = 0;
    at_ = bits_as<std::uintptr_t>(next < product_->panels ? product_->weights + next * product_->panel_bytes
                                                          : product_->upcoming);
  }

  // To be called for each `Bytes` of weights that are used.
  template <int Bytes>
  HOSTMOE_INLINE void advance() {
    constexpr int kShare = (Bytes + 1) / 2;
    if (is_wide_) {
      request_pair<kShare, true>(at_ + pair_offset_, 4 * stream_bytes_);
      pair_offset_ += stream_bytes_;
      if (pair_offset_ != 4 * stream_bytes_) return;
      pair_offset_ = 0;
    } else {
      request_pair<kShare, false>(at_, stream_bytes_);
    }
    at_ += (kShare * pace_ + kFullPace - 1) / kFullPace;
  }

  // The same before each slice of a run. At most two slices' worth at once: longer bursts fill the miss buffers and
  // stall the core.
  template <class F, int RunSlices>
  HOSTMOE_INLINE void begin_slice(int slice) {
    if (slice % 2 == 0) advance<kPackedBlockBytes<F> / kBlockSlices<F>*(RunSlices > 1 ? 2 : 1)>();
  }

 private:
  template <int Bytes, bool IntoL1>
  HOSTMOE_INLINE static void request_pair(std::uintptr_t first, std::size_t apart) {
    HOSTMOE_UNROLL
    for (int offset = 0; offset < Bytes; offset += kCacheLine) {
      request_line<IntoL1>(first + offset);
      request_line<IntoL1>(first + apart + offset);
    }
  }

  static constexpr std::size_t kShortestStream = 8192;  // with shorter ones, a single stream is faster
  static constexpr std::size_t kFullPace = 1024;

  const Product* product_;
  std::size_t pace_;
  bool is_wide_;
  int window_panels_ = 1;
  std::size_t stream_bytes_;
  std::uintptr_t at_ = 0;  // in the first stream
  std::size_t pair_offset_ = 0;
};

}  // namespace hostmoe::kernels
