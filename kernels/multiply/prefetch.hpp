// Requests weights from memory while earlier ones are multiplied. A kernel tells its Prefetcher how many bytes it has
// used, and that requests as many. Cores differ in how many streams of addresses serve them best: see tuning.cpp.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Whether the tier has copies of its kernels for Prefetch::one_stream, the way of cores that want all requests in L1.
template <class Simd>
inline constexpr bool kHasOneStream = Simd::kLanes >= kLanesForPrefetchChoice&& Simd::kWideSums;

// A pace is the bytes that are requested for every 1,024 that are used.
inline constexpr std::size_t kFullPace = 1024;

// Requests at most two slices' worth at once: longer bursts fill the miss buffers and stall the core.
template <class F, int BraidSlices>
HOSTMOE_INLINE void advance_by_slice(auto& prefetcher, int slice) {
  if (slice % 2 == 0) prefetcher.template advance<kPackedBlockBytes<F> / kBlockSlices<F>*(BraidSlices > 1 ? 2 : 1)>();
}

// While one window of a few panels is multiplied, requests the next as several streams at once. Most cores get a tenth
// more from memory that way than by running ahead in a single stream. Only two advance at a time, which keeps the
// bursts short. Simd only gives each target a copy of its own.
//
// The number of streams is a template argument, because choosing it inside the loops cost BF16 8% at four tokens.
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

  // The same, to be called before each slice of a braid.
  template <class F, int BraidSlices>
  HOSTMOE_INLINE void begin_slice(int slice) {
    advance_by_slice<F, BraidSlices>(*this, slice);
  }

 private:
  static constexpr int kStreams = static_cast<int>(Way);
  static constexpr bool kIntoL1 = Way == Prefetch::eight_streams;

  // Below 8 KiB a single stream is faster. On Zen 3, two streams of 20 KiB take 4% less time than two of 8 KiB.
  static constexpr std::size_t kShortestStream = kStreams == 2 ? 20480 : 8192;

  const Product* product_;
  std::size_t pace_;
  int window_panels_ = 1;
  std::size_t stream_bytes_;
  std::uintptr_t at_ = 0;  // in the first stream
  std::size_t pair_offset_ = 0;
};

// Runs a fixed distance ahead of the kernel, and goes on to what is upcoming at the end of the product.
template <class Simd>
class Prefetcher<Simd, Prefetch::one_stream> {
 public:
  // The first pass reads a whole panel while only a share of one is requested, so the requests start that much further
  // on.
  HOSTMOE_INLINE Prefetcher(const Product& product, int passes)
      : pace_((kFullPace + passes - 1) / passes),
        at_(bits_as<std::uintptr_t>(product.weights) + kLead + product.panel_bytes * (passes - 1) / passes),
        end_(bits_as<std::uintptr_t>(product.weights) + product.panels * product.panel_bytes),
        upcoming_(bits_as<std::uintptr_t>(product.upcoming)) {}

  HOSTMOE_INLINE static void begin_panel(int /*panel*/) {}

  template <int Bytes>
  HOSTMOE_INLINE void advance() {
    if (at_ >= end_) [[unlikely]] {
      at_ = upcoming_;
      end_ = UINTPTR_MAX;
    }
    HOSTMOE_UNROLL
    for (int offset = 0; offset < Bytes; offset += kCacheLine) request_line<true>(at_ + offset);
    at_ += (Bytes * pace_ + kFullPace - 1) / kFullPace;
  }

  // Requests into L1 stall the core sooner than those into L2, so these go one slice's worth at a time.
  template <class F, int BraidSlices>
  HOSTMOE_INLINE void begin_slice(int /*slice*/) {
    advance<kPackedBlockBytes<F> / kBlockSlices<F>>();
  }

 private:
  // On Zen 5, 4 KiB is too late for Q6_K's long blocks, and 16 KiB is slower for Q8_0 and BF16.
  static constexpr std::size_t kLead = 8192;

  std::size_t pace_;
  std::uintptr_t at_;
  std::uintptr_t end_;
  std::uintptr_t upcoming_;
};

}  // namespace hostmoe::kernels
