// The feed (see walk.hpp) that lets a kernel multiply a few tokens by weights that still lie row after row in their
// source. It packs each block as the kernel comes to it, so the packed copy never leaves L1, and the kernel's
// prefetching keeps memory busy throughout. Packing a whole panel first takes a fifth longer.
#pragma once

#include "kernels/multiply/walk.hpp"
#include "kernels/pack/pack_blocks.hpp"

namespace hostmoe::kernels {

// Requests a panel in a few streams, while an earlier one is multiplied. Packing a long block takes as long as
// multiplying by it, so half of the requests come before each of the two, and the memory is busy throughout. Zen 5
// takes a tenth to a third less time if they go into L1.
template <class F, class Simd, bool IntoL1>
class RowRequester {
 public:
  HOSTMOE_INLINE RowRequester(std::uintptr_t first, std::size_t bytes) : at_(first), stream_bytes_(bytes / kStreams) {}

  // A panel's first block needs the start of its last row, which is requested last. A short panel is multiplied before
  // that arrives, so the requests then go two panels ahead, which gains up to a quarter. The bound is thus a matter of
  // memory's latency, and no cache's size: any L2 holds two such panels, whereas two long ones would crowd it.
  HOSTMOE_INLINE static int panels_ahead(std::size_t panel_bytes) { return IntoL1 || panel_bytes < 32768 ? 2 : 1; }

  HOSTMOE_INLINE void begin_block() {
    if constexpr (kParts > 1) advance<kPackedBlockBytes<F>>();
  }

  template <class, int>
  HOSTMOE_INLINE void begin_slice(int /*slice*/) {
    advance<kPackedBlockBytes<F> / kBlockSlices<F>>();
  }

  template <int Bytes>
  HOSTMOE_INLINE void advance() {
    constexpr int kShare = (Bytes - 1) / (kParts * kStreams) + 1;
    HOSTMOE_EACH(line, stream, (kShare - 1) / kCacheLine + 1, kStreams) {
      request_line<IntoL1>(at_ + stream * stream_bytes_ + line * std::size_t{kCacheLine});
    }
    at_ += kShare;
  }

 private:
  static constexpr int kParts = kBlockSlices<F> > 1 ? 2 : 1;
  static constexpr int kStreams = IntoL1 && kPackedBlockBytes<F> >= 512 ? 4 : 2;

  std::uintptr_t at_;
  std::size_t stream_bytes_;
};

// The feed for one panel's rows.
template <class F, class Simd, class Requester>
class RowFeed : public Requester {
 public:
  struct Room {
    alignas(kCacheLine) std::byte bytes[kPackedBlockBytes<F>];
  };
  static constexpr bool kPacksScales = true;

  HOSTMOE_INLINE RowFeed(const std::byte* rows, std::size_t panel_bytes, std::uintptr_t upcoming)
      : Requester(upcoming, panel_bytes), next_(rows), stride_(panel_bytes / kPanelRows) {}

  // Short blocks are packed inline, since a function call costs them a third of their speed. It costs long ones
  // nothing, and saves compile time.
  HOSTMOE_INLINE const std::byte* open(const std::byte* /*if_packed*/, Room& room) {
    Requester::begin_block();
    if constexpr (F::kBlockColumns > 2 * kSliceColumns) {
      pack_by_call(next_, stride_, room);
    } else {
      pack(next_, stride_, room);
    }
    next_ = opaque(next_ + F::kBlockBytes);
    return room.bytes;
  }

 private:
  struct NoRequests {
    HOSTMOE_INLINE static void advance() {}
  };

  HOSTMOE_INLINE static void pack(const std::byte* from, std::size_t stride, Room& room) {
    NoRequests none;
    Packer<F, Simd>::interleave_block(from, stride, room.bytes, none);
  }

  [[gnu::noinline]] static void pack_by_call(const std::byte* from, std::size_t stride, Room& room) {
    pack(from, stride, room);
  }

  const std::byte* next_;
  std::size_t stride_;
};

template <class F, class Simd, class Kernel, int Tokens, class Requester>
HOSTMOE_INLINE void feed_rows(const Product& product) {
  const int lead = product.panels > 1 ? Requester::panels_ahead(product.panel_bytes) : 1;
  const StageInputs inputs(product, 0, product.columns);
  for (int panel = 0; panel < product.panels; ++panel) {
    const std::byte* rows = product.weights + panel * product.panel_bytes;
    const int beyond = panel + lead - product.panels;
    const std::uintptr_t upcoming = beyond < 0
                                        ? bits_as<std::uintptr_t>(rows) + lead * product.panel_bytes
                                        : bits_as<std::uintptr_t>(product.upcoming) + beyond * product.panel_bytes;
    RowFeed<F, Simd, Requester> feed(rows, product.panel_bytes, upcoming);
    direct_pass<Kernel, Tokens>(product.tokens, rows, inputs, 0, product.sums + panel * kPanelRows, &feed);
  }
}

template <class F, class Simd, class Kernel, int Tokens>
void multiply_rows(const Product& product) {
  if constexpr (kHasOneStream<Simd>) {
    if (product.prefetch == Prefetch::one_stream)
      return feed_rows<F, Simd, Kernel, Tokens, RowRequester<F, Simd, true>>(product);
  }
  feed_rows<F, Simd, Kernel, Tokens, RowRequester<F, Simd, false>>(product);
}

}  // namespace hostmoe::kernels
