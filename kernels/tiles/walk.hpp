// The order in which a tile visits its weights and tokens, shared by the integer and the float tile.
#pragma once

#include "kernels/formats/layout.hpp"
#include "kernels/simd/shape.hpp"
#include "kernels/tiles/prefetch.hpp"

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

// The activations that meet a stage, where they lie.
struct StageInputs {
  const void* const* tokens;
  int first_column;
  int columns;

  HOSTMOE_INLINE StageInputs(const Tile& tile, int first, int count)
      : tokens(tile.inputs), first_column(first), columns(count) {}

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

// Runs a tile with a Kernel that offers:
//   kShape, kDirectHeight   what fits the registers in the staged and in the direct path
//   kDirectTokens           up to how many tokens the direct path is faster
//   direct<Tokens>          the sums of a whole panel, decoding weights in registers
//   Stage, stage            part of a panel, decoded once for more tokens than that
//   Inputs                  the activations for that part
//   staged<Tokens, Panels>  adds the products of stages to the sums
// Both paths do the same arithmetic in the same order, so a token's result does not depend on its company.
template <class F, class Simd, class Kernel>
class TileWalk {
 public:
  static void run(const Tile& tile) {
    if constexpr (Kernel::kDirectTokens < kMaxTileTokens) {
      if (tile.tokens > Kernel::kDirectTokens) return staged(tile);
    }
    const int passes = (tile.tokens + kDirectHeight - 1) / kDirectHeight;
    const int height = tile.tokens / passes;
    const int taller = tile.tokens % passes;
    const StageInputs inputs(tile, 0, tile.columns);
    Prefetcher<Simd> prefetcher(tile, passes);
    for (int panel = 0; panel < tile.panels; ++panel) {
      prefetcher.begin_panel(panel);
      for (int pass = 0, token = 0; pass < passes; token += height + (pass < taller ? 1 : 0), ++pass) {
        direct_pass(height + (pass < taller ? 1 : 0), tile.weights + panel * tile.panel_bytes, inputs, token,
                    tile.sums + token * kTileStride + panel * kPanelRows, &prefetcher);
      }
    }
  }

 private:
  using Stage = typename Kernel::Stage;
  using Inputs = typename Kernel::Inputs;
  static constexpr int kTokens = Kernel::kShape.tokens;
  static constexpr int kPanels = (Kernel::kShape.vectors - 1) / kPanelVectors<Simd> + 1;
  static constexpr int kStageBytes = kStageColumns / F::kBlockColumns * kPackedBlockBytes<F>;
  static_assert(kPanels <= 2);

  static constexpr int kDirectHeight = Kernel::kDirectHeight;

  template <int Tokens = kDirectHeight>
  HOSTMOE_INLINE static void direct_pass(int tokens, const auto&... arguments) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens) return direct_pass<Tokens - 1>(tokens, arguments...);
    }
    Kernel::template direct<Tokens>(arguments...);
  }

  template <int Tokens = kTokens>
  HOSTMOE_INLINE static void staged_pass(int tokens, int panels, const auto&... arguments) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens) return staged_pass<Tokens - 1>(tokens, panels, arguments...);
    }
    if (panels == kPanels) return Kernel::template staged<Tokens, kPanels>(arguments...);
    Kernel::template staged<Tokens, 1>(arguments...);
  }

  // Columns are the outer loop, so that the inputs' share of them stays in L1 for all panels.
  [[gnu::noinline]] static void staged(const Tile& tile) {
    for (int token = 0; token < tile.tokens; ++token) {
      __builtin_memset(tile.sums + token * kTileStride, 0, sizeof(float) * tile.panels * kPanelRows);
    }
    Stage stages[kPanels];
    for (int column = 0; column < tile.columns; column += kStageColumns) {
      const int columns = stage_columns(tile.columns, column);
      const Inputs inputs(tile, column, columns);
      const std::byte* first_blocks = tile.weights + column / kStageColumns * std::size_t{kStageBytes};
      for (int panel = 0; panel < tile.panels; panel += kPanels) {
        const int panels = tile.panels - panel < kPanels ? 1 : kPanels;
        const std::byte* blocks = first_blocks + panel * tile.panel_bytes;
        const bool last_columns = column + columns == tile.columns;
        const std::byte* next = panel + panels < tile.panels ? blocks + panels * tile.panel_bytes
                                : last_columns               ? tile.upcoming
                                                             : first_blocks + kStageBytes;
        for (int i = 0; i < panels; ++i) Kernel::stage(blocks + i * tile.panel_bytes, columns, stages[i]);
        multiply_stages(tile, stages, panels, inputs, tile.sums + panel * kPanelRows, next);
      }
    }
  }

  // The next stages' weights are requested a few lines for each pass: all at once, they would stall the core.
  HOSTMOE_INLINE static void multiply_stages(const Tile& tile, const Stage* stages, int panels, const Inputs& inputs,
                                             float* sums, const std::byte* next) {
    const int share = kStageBytes / ((tile.tokens + kTokens - 1) / kTokens) + 1;
    int requested = 0;
    for (int token = 0, due = share; token < tile.tokens; token += kTokens, due += share) {
      for (; requested < due; requested += kCacheLine) {
        HOSTMOE_UNROLL
        for (int i = 0; i < kPanels; ++i)
          request_line(bits_as<std::uintptr_t>(next) + i * tile.panel_bytes + requested);
      }
      staged_pass(tile.tokens - token, panels, stages, inputs, token, sums + token * kTileStride);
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
    return reinterpret_cast<Unaligned*>(sums + token * kTileStride + vector * Simd::kLanes);
  }
};

}  // namespace hostmoe::kernels
