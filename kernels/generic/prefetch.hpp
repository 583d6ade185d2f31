// Requests weights from memory while earlier ones are multiplied.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// While one window of a few panels is multiplied, requests the next as several streams at once. A core gets a tenth
// more from memory that way than by running ahead in a single stream. Only two advance at a time, which keeps the
// bursts short. Simd only gives each target a copy of its own.
//
// The way is a template argument, because choosing it inside the loops cost BF16 8% at four tokens.
template <class Simd, Prefetch Way>
class Prefetcher {
 public:
  // Each panel is read `passes` times, and the requests are spread over them all.
  HOSTMOE_INLINE Prefetcher(const Product& product, int passes)
      : product_(&product), pace_((kFullPace + passes - 1) / passes) {
    while (window_panels_ * product.panel_bytes < kStreams * kShortestStream && 2 * window_panels_ <= product.panels) {
      window_panels_ *= 2;
    }
    stream_bytes_ = window_panels_ * product.panel_bytes / kStreams;
    if (product.is_cached) {
      pace_ = cached_prefetch_bytes(pace_);
      stream_bytes_ = cached_prefetch_bytes(stream_bytes_);
    }
  }

  // Requests one run of memory while as much is read once. It has no use for begin_panel.
  HOSTMOE_INLINE Prefetcher(std::uintptr_t run, std::size_t bytes)
      : product_(nullptr), pace_(kFullPace), stream_bytes_(bytes / kStreams), at_(run) {}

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
    const std::size_t half_window = kStreams / 2 * stream_bytes_;
    HOSTMOE_UNROLL
    for (int offset = 0; offset < kShare; offset += kCacheLine) {
      request_line<kIntoL1>(at_ + pair_offset_ + offset);
      request_line<kIntoL1>(at_ + pair_offset_ + half_window + offset);
    }
    if constexpr (kStreams > 2) {
      pair_offset_ += stream_bytes_;
      if (pair_offset_ != half_window) return;
      pair_offset_ = 0;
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
  static constexpr int kStreams = static_cast<int>(Way);
  static constexpr bool kIntoL1 = Way == Prefetch::eight_streams;
  static constexpr std::size_t kShortestStream = 8192;  // with shorter ones, a single stream is faster
  static constexpr std::size_t kFullPace = 1024;

  const Product* product_;
  std::size_t pace_;
  int window_panels_ = 1;
  std::size_t stream_bytes_;
  std::uintptr_t at_ = 0;  // in the first stream
  std::size_t pair_offset_ = 0;
};

}  // namespace hostmoe::kernels
