// The feed (see walk.hpp) that lets a kernel multiply a few tokens by weights that still lie row after row in their
// source. It packs each block as the kernel comes to it, so the packed copy never leaves L1, and the kernel's
// prefetching keeps memory busy throughout. Packing a whole panel first takes a fifth longer.
#pragma once

#include "kernels/multiply/walk.hpp"
#include "kernels/pack/pack_blocks.hpp"

namespace hostmoe::kernels {

// The feed for one panel's rows. It prefetches in two streams on every CPU: a panel is too short for eight, and each
// way would take its own copy of the kernels. Also requesting each row of floats into L1 saved at most 6% for BF16 on
// Zen 5, and cost F32 as much.
template <class F, class Simd>
class RowFeed : public Prefetcher<Simd, Prefetch::two_streams> {
 public:
  struct Room {
    alignas(kCacheLine) std::byte bytes[kPackedBlockBytes<F>];
  };
  static constexpr bool kPacksScales = true;

  HOSTMOE_INLINE RowFeed(const std::byte* rows, std::size_t panel_bytes, std::uintptr_t upcoming)
      : Prefetcher<Simd, Prefetch::two_streams>(upcoming, panel_bytes),
        next_(rows),
        stride_(panel_bytes / kPanelRows) {}

  // Short blocks are packed inline, since a function call costs them a third of their speed. It costs long ones
  // nothing, and saves compile time.
  HOSTMOE_INLINE const std::byte* open(const std::byte* /*if_packed*/, Room& room) {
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

template <class F, class Simd, class Kernel, int Tokens>
void multiply_rows(const Product& product) {
  // A panel's first block needs the start of its last row, which is requested last. A short panel is multiplied before
  // that arrives, so the requests then go two panels ahead, which gains up to a quarter. The bound is thus a matter of
  // memory's latency, and no cache's size: any L2 holds two such panels, whereas two long ones would crowd it.
  constexpr std::size_t kShortPanelBytes = 32768;
  const int lead = product.panels > 1 && product.panel_bytes < kShortPanelBytes ? 2 : 1;
  const StageInputs inputs(product, 0, product.columns);
  for (int panel = 0; panel < product.panels; ++panel) {
    const std::byte* rows = product.weights + panel * product.panel_bytes;
    const int beyond = panel + lead - product.panels;
    const std::uintptr_t upcoming = beyond < 0
                                        ? bits_as<std::uintptr_t>(rows) + lead * product.panel_bytes
                                        : bits_as<std::uintptr_t>(product.upcoming) + beyond * product.panel_bytes;
    RowFeed<F, Simd> feed(rows, product.panel_bytes, upcoming);
    direct_pass<Kernel, Tokens>(product.tokens, rows, inputs, 0, product.sums + panel * kPanelRows, &feed);
  }
}

}  // namespace hostmoe::kernels
