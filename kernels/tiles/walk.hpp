// The order in which a tile visits its weights and tokens, shared by the integer and the float tile.
#pragma once

#include "kernels/formats/layout.hpp"
#include "kernels/simd/shape.hpp"

namespace hostmoe::kernels {

// Columns decoded at a time when many tokens share them: the largest block, and small enough for L1 even as floats.
inline constexpr int kStageColumns = 256;
inline constexpr int kStageSlices = kStageColumns / kSliceColumns;

inline constexpr int kCacheLine = 64;

template <class Simd>
inline constexpr int kPanelVectors = kPanelRows / Simd::kLanes;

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

HOSTMOE_INLINE int stage_columns(const Tile& tile, int first) {
  return tile.columns - first < kStageColumns ? tile.columns - first : kStageColumns;
}

// Into L2. The address is an integer because it may lie outside any object.
HOSTMOE_INLINE void request_line(std::uintptr_t address) { __builtin_prefetch(bits_as<const void*>(address), 0, 2); }

// While one window of a few panels is multiplied, requests the next as several streams at once. A core gets a tenth
// more from memory that way than by running ahead in a single stream.
template <class Simd>
class Prefetcher {
 public:
  HOSTMOE_INLINE explicit Prefetcher(const Tile& tile) : tile_(tile) {
    while (window_panels_ * tile.panel_bytes < kStreams * kShortestStream && 2 * window_panels_ <= tile.panels) {
      window_panels_ *= 2;
    }
    stream_bytes_ = window_panels_ * tile.panel_bytes / kStreams;
  }

  HOSTMOE_INLINE void begin_panel(int panel) {
    if ((panel & (window_panels_ - 1)) != 0) return;
    const int next = panel + window_panels_;
    at_ = bits_as<std::uintptr_t>(next < tile_.panels ? tile_.weights + next * tile_.panel_bytes : tile_.upcoming);
  }

  // To be called for each `Bytes` of weights that are used.
  template <int Bytes>
  HOSTMOE_INLINE void advance() {
    constexpr int kShare = (Bytes + kStreams - 1) / kStreams;
    HOSTMOE_UNROLL
    for (int offset = 0; offset < kShare; offset += kCacheLine) {
      HOSTMOE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) request_line(at_ + stream * stream_bytes_ + offset);
    }
    at_ += kShare;
  }

  // The same before each slice of a run. At most two slices' worth at once: longer bursts fill the miss buffers and
  // stall the core.
  template <class F, int RunSlices>
  HOSTMOE_INLINE void begin_slice(int slice) {
    if (slice % 2 == 0) advance<kPackedBlockBytes<F> / kBlockSlices<F>*(RunSlices > 1 ? 2 : 1)>();
  }

 private:
  static constexpr int kStreams = 2;
  static constexpr std::size_t kShortestStream = 8192;  // with shorter ones, a single stream is faster

  const Tile& tile_;
  int window_panels_ = 1;
  std::size_t stream_bytes_;
  std::uintptr_t at_ = 0;
};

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
//   kShape, kDirectTokens                what fits the registers, and up to how many tokens the direct path is faster
//   direct<Tokens>(tile)                 the whole tile, decoding weights in registers
//   Stage, stage(blocks, columns, out)   part of a panel, decoded once for more tokens than that
//   Inputs(tile, first_column, columns)  the activations for that part
//   staged<Tokens, Panels>(stages, inputs, first_token, sums)   adds the products to the sums
// Both paths do the same arithmetic in the same order, so a token's result does not depend on its company.
template <class F, class Simd, class Kernel>
class TileWalk {
 public:
  static void run(const Tile& tile) {
    if (tile.tokens > Kernel::kDirectTokens) return staged(tile);
    const int passes = (tile.tokens + kTokens - 1) / kTokens;
    Tile part = tile;
    for (int left = passes, done = 0; left > 0; --left, done += part.tokens) {
      part.tokens = (tile.tokens - done + left - 1) / left;
      part.inputs = tile.inputs + done;
      part.sums = tile.sums + done * kTileStride;
      part.upcoming = left > 1 ? tile.weights : tile.upcoming;
      direct(part);
    }
  }

 private:
  using Stage = typename Kernel::Stage;
  using Inputs = typename Kernel::Inputs;
  static constexpr int kTokens = Kernel::kShape.tokens;
  static constexpr int kPanels = (Kernel::kShape.vectors - 1) / kPanelVectors<Simd> + 1;
  static constexpr int kStageBytes = kStageColumns / F::kBlockColumns * kPackedBlockBytes<F>;
  static_assert(kPanels <= 2);

  template <int Tokens = (Kernel::kDirectTokens < kTokens ? Kernel::kDirectTokens : kTokens)>
  HOSTMOE_INLINE static void direct(const Tile& tile) {
    if (tile.tokens == Tokens) return Kernel::template direct<Tokens>(tile);
    if constexpr (Tokens > 1) direct<Tokens - 1>(tile);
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
      const int columns = stage_columns(tile, column);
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
