// The order in which a kernel visits its weights and tokens. The integer, dot and float kernels all use it.
//
// Weights must be decoded before they are multiplied, and the best place for that depends on how many tokens share
// them. A few tokens take the direct path, which decodes in registers as it goes along a panel (16 interleaved rows).
// Many take the staged path, which decodes some columns of a panel into a buffer in L1, a stage, for all tokens to
// read.
#pragma once

#include "kernels/formats/layout.hpp"
#include "kernels/multiply/prefetch.hpp"
#include "kernels/simd/shape.hpp"

namespace hostmoe::kernels {

// Columns decoded at a time when many tokens share them: the largest block, and small enough for L1 even as floats.
inline constexpr int kStageColumns = 256;
inline constexpr int kStageSlices = kStageColumns / kSliceColumns;

template <class Simd>
inline constexpr int kPanelVectors = kPanelRows / Simd::kLanes;

// For floats of 16 bits or more, a stage would be little more than a copy.
template <class F>
inline constexpr bool kNeedsNoStage = F::kBlockBytes >= 2 * F::kBlockColumns;

// Two nested loops, fully unrolled.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares its arguments
#define HOSTMOE_EACH(outer, inner, outers, inners)              \
  HOSTMOE_UNROLL                                                \
  for (int outer = 0; outer < (outers); ++outer) HOSTMOE_UNROLL \
  for (int inner = 0; inner < (inners); ++inner)
// NOLINTEND(bugprone-macro-parentheses)

template <class Simd>
HOSTMOE_INLINE typename Simd::F32 broadcast_float(const float* value) {
  return bits_as<typename Simd::F32>(Simd::broadcast(value));
}

consteval int lesser(int a, int b) { return a < b ? a : b; }

HOSTMOE_INLINE int stage_columns(int columns, int first) {
  return columns - first < kStageColumns ? columns - first : kStageColumns;
}

// Where each token's encoded activations lie, and which of their columns are to be multiplied.
struct StageInputs {
  const void* const* tokens;
  int first_column;
  int columns;

  HOSTMOE_INLINE StageInputs(const Product& product, int first, int count)
      : tokens(product.inputs), first_column(first), columns(count) {}

  template <class Slice, int Tokens>
  HOSTMOE_INLINE void point(int first_token, const Slice* (&slices)[Tokens]) const {
    HOSTMOE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      slices[t] = static_cast<const Slice*>(tokens[first_token + t]) + first_column / kSliceColumns;
    }
  }
};

template <class Slice, int Tokens>
HOSTMOE_INLINE void advance(const Slice* (&slices)[Tokens], int count) {
  HOSTMOE_UNROLL
  for (int t = 0; t < Tokens; ++t) slices[t] += count;
}

// A feed gives a kernel's direct path its packed blocks, one after the other, and prefetches those to come. This one is
// for weights that are packed already. Those of row_feed.hpp and loose_feed.hpp pack each block into a Room first.
template <class Simd, Prefetch Way>
struct PackedFeed : Prefetcher<Simd, Way> {
  struct Room {};
  static constexpr bool kPacksScales = false;  // If so, the opened block has them. Otherwise the given one does.

  HOSTMOE_INLINE PackedFeed(const Product& product, int passes) : Prefetcher<Simd, Way>(product, passes) {}

  HOSTMOE_INLINE static const std::byte* open(const std::byte* block, Room& /*room*/) { return block; }
};

// Runs a kernel's direct path for a count of tokens from 1 to `Tokens`.
template <class Kernel, int Tokens>
HOSTMOE_INLINE void direct_pass(int tokens, const auto&... arguments) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return direct_pass<Kernel, Tokens - 1>(tokens, arguments...);
  }
  Kernel::template direct<Tokens>(arguments...);
}

// Computes a product with a Kernel that offers:
//   kShape, kDirectHeight   what fits the registers in the staged and in the direct path
//   kDirectTokens           up to how many tokens the direct path is faster
//   direct<Tokens>          the sums of a whole panel, decoding weights in registers
//   kReadsRows              whether that opens its blocks through the feed, and so can take a RowFeed or LooseFeed
//   Stage, stage            part of a panel, decoded once for more tokens than that
//   Inputs                  the activations for that part
//   staged<Tokens, Panels>  adds the products of stages to the sums
// Both paths do the same arithmetic in the same order, so a token's result does not depend on the other tokens.
template <class F, class Simd, class Kernel>
class ProductWalk {
 public:
  static void run(const Product& product) {
    if constexpr (Kernel::kDirectTokens < kMaxTileTokens) {
      if (product.tokens > Kernel::kDirectTokens) return staged(product);
    }
    if constexpr (Simd::kLanes >= kLanesForPrefetchChoice) {
      if (product.prefetch == Prefetch::eight_streams) return direct<Prefetch::eight_streams>(product);
      if constexpr (kHasOneStream<Simd>) {
        // The single stream requests the product's own weights, which is of no use if they have just been packed.
        // Panels that a call widens are not marked as cached, and take it too.
        if (product.prefetch == Prefetch::one_stream && !product.is_cached)
          return direct<Prefetch::one_stream>(product);
      }
    }
    direct<Prefetch::two_streams>(product);
  }

 private:
  template <Prefetch Way>
  HOSTMOE_INLINE static void direct(const Product& product) {
    const int passes = (product.tokens + kDirectHeight - 1) / kDirectHeight;
    const int height = product.tokens / passes;
    const int taller = product.tokens % passes;
    const StageInputs inputs(product, 0, product.columns);
    PackedFeed<Simd, Way> feed(product, passes);
    for (int panel = 0; panel < product.panels; ++panel) {
      feed.begin_panel(panel);
      for (int pass = 0, token = 0; pass < passes; token += height + (pass < taller ? 1 : 0), ++pass) {
        direct_pass<Kernel, kDirectHeight>(height + (pass < taller ? 1 : 0),
                                           product.weights + panel * product.panel_bytes, inputs, token,
                                           product.sums + token * kSumsStride + panel * kPanelRows, &feed);
      }
    }
  }

  using Stage = typename Kernel::Stage;
  using Inputs = typename Kernel::Inputs;
  static constexpr int kTokens = Kernel::kShape.tokens;
  static constexpr int kPanels = (Kernel::kShape.vectors - 1) / kPanelVectors<Simd> + 1;
  static constexpr int kStageBytes = kStageColumns / F::kBlockColumns * kPackedBlockBytes<F>;
  static_assert(kPanels <= 2);

  static constexpr int kDirectHeight = Kernel::kDirectHeight;

  template <int Tokens = kTokens>
  HOSTMOE_INLINE static void staged_pass(int tokens, int panels, const auto&... arguments) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens) return staged_pass<Tokens - 1>(tokens, panels, arguments...);
    }
    if (panels == kPanels) return Kernel::template staged<Tokens, kPanels>(arguments...);
    Kernel::template staged<Tokens, 1>(arguments...);
  }

  // Columns are the outer loop, so that the inputs' share of them stays in L1 for all panels.
  [[gnu::noinline]] static void staged(const Product& product) {
    for (int token = 0; token < product.tokens; ++token) {
      __builtin_memset(product.sums + token * kSumsStride, 0, sizeof(float) * product.panels * kPanelRows);
    }
    Stage stages[kPanels];
    const bool is_cached = product.is_cached;
    const std::byte* in_order = product.upcoming;
    for (int column = 0; column < product.columns; column += kStageColumns) {
      const int columns = stage_columns(product.columns, column);
      const Inputs inputs(product, column, columns);
      const std::byte* first_blocks = product.weights + column / kStageColumns * std::size_t{kStageBytes};
      for (int panel = 0; panel < product.panels; panel += kPanels) {
        const int panels = product.panels - panel < kPanels ? 1 : kPanels;
        const std::byte* blocks = first_blocks + panel * product.panel_bytes;
        const bool last_columns = column + columns == product.columns;
        const std::byte* next = panel + panels < product.panels ? blocks + panels * product.panel_bytes
                                : last_columns                  ? product.upcoming
                                                                : first_blocks + kStageBytes;
        for (int i = 0; i < panels; ++i) Kernel::stage(blocks + i * product.panel_bytes, columns, stages[i]);
        multiply_stages(product, stages, panels, inputs, product.sums + panel * kPanelRows, is_cached ? in_order : next,
                        is_cached ? kStageBytes : product.panel_bytes);
        in_order += panels * (columns / F::kBlockColumns) * std::size_t{kPackedBlockBytes<F>};
      }
    }
  }

  // The next stages' weights are requested a few lines for each pass: all at once, they would stall the core.
  HOSTMOE_INLINE static void multiply_stages(const Product& product, const Stage* stages, int panels,
                                             const Inputs& inputs, float* sums, const std::byte* next,
                                             std::size_t apart) {
    const int share = kStageBytes / ((product.tokens + kTokens - 1) / kTokens) + 1;
    int requested = 0;
    for (int token = 0, due = share; token < product.tokens; token += kTokens, due += share) {
      for (; requested < due; requested += kCacheLine) {
        HOSTMOE_UNROLL
        for (int i = 0; i < kPanels; ++i) {
          const std::uintptr_t line = bits_as<std::uintptr_t>(next) + i * apart + requested;
          kHasOneStream<Simd>&& product.prefetch == Prefetch::one_stream ? request_line<true>(line)
                                                                         : request_line(line);
        }
      }
      staged_pass(product.tokens - token, panels, stages, inputs, token, sums + token * kSumsStride);
    }
  }
};

// The sums of a few vectors of rows for a few tokens.
template <class Simd, int Tokens, int Vectors = kPanelVectors<Simd>>
struct Sums {
  typename Simd::F32 at[Tokens][Vectors];

  HOSTMOE_INLINE void read(float* sums) {
    HOSTMOE_EACH(t, v, Tokens, Vectors) at[t][v] = *place(sums, t, v);
  }

  HOSTMOE_INLINE void write(float* sums) const {
    HOSTMOE_EACH(t, v, Tokens, Vectors) *place(sums, t, v) = at[t][v];
  }

  HOSTMOE_INLINE void add_to(float* sums) const {
    HOSTMOE_EACH(t, v, Tokens, Vectors) *place(sums, t, v) += at[t][v];
  }

 private:
  // Through memcpy, GCC would take the sums for integers, and copy each to another register and back in every loop.
  typedef typename Simd::F32 Unaligned __attribute__((aligned(4), may_alias));  // NOLINT(modernize-use-using)

  HOSTMOE_INLINE static Unaligned* place(float* sums, int token, int vector) {
    return reinterpret_cast<Unaligned*>(sums + token * kSumsStride + vector * Simd::kLanes);
  }
};

}  // namespace hostmoe::kernels
