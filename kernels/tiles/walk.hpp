// The order in which a tile visits its weights and tokens, shared by the integer and the float tile.
#pragma once

#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// Columns decoded at a time when many tokens share them: the largest block, and small enough for L1 even as floats.
inline constexpr int kStageColumns = 256;

// Up to this many tokens, each count has code of its own. Above, only even ones do, which bounds the code's size.
inline constexpr int kEveryHeight = 6;

inline constexpr int kCacheLine = 64;

template <class Simd>
inline constexpr int kPanelVectors = kPanelRows / Simd::kLanes;

// Visits each token and each vector of a panel's rows, fully unrolled.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares its arguments
#define HOSTMOE_EACH_SUM(token, vector, tokens)                 \
  HOSTMOE_UNROLL                                                \
  for (int token = 0; token < (tokens); ++token) HOSTMOE_UNROLL \
  for (int vector = 0; vector < kPanelVectors<Simd>; ++vector)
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

 private:
  static constexpr int kStreams = 2;
  static constexpr std::size_t kShortestStream = 8192;  // with shorter ones, a single stream is faster

  const Tile& tile_;
  int window_panels_ = 1;
  std::size_t stream_bytes_;
  std::uintptr_t at_ = 0;
};

// Runs a tile with a Kernel that offers:
//   kTokens                              how many tokens fit the registers
//   kDirectTokens                        up to how many tokens the direct path is faster
//   direct<Tokens>(tile)                 the whole tile, decoding weights in registers
//   Stage, stage(blocks, columns, out)   part of a panel, decoded once for more tokens than that
//   staged<Tokens>(stage, first_column, columns, inputs, sums)   adds that part's products to the sums
// Both paths do the same arithmetic in the same order, so a token's result does not depend on its company.
template <class F, class Simd, class Kernel>
class TileWalk {
 public:
  static void run(const Tile& tile) {
    if (tile.tokens > Kernel::kDirectTokens) return staged(tile);
    const int passes = (tile.tokens + Kernel::kTokens - 1) / Kernel::kTokens;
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
  static constexpr int kStageBytes = kStageColumns / F::kBlockColumns * kPackedBlockBytes<F>;

  template <int Tokens = (Kernel::kDirectTokens < Kernel::kTokens ? Kernel::kDirectTokens : Kernel::kTokens)>
  HOSTMOE_INLINE static void direct(const Tile& tile) {
    if (tile.tokens == Tokens) return Kernel::template direct<Tokens>(tile);
    if constexpr (Tokens > 1) direct<Tokens - 1>(tile);
  }

  // Returns how many tokens it took.
  template <int Tokens = Kernel::kTokens, class... Arguments>
  HOSTMOE_INLINE static int staged_tokens(int tokens, const Arguments&... arguments) {
    if constexpr (Tokens > 1) {
      if (tokens < Tokens) return staged_tokens<Tokens - (Tokens > kEveryHeight ? 2 : 1)>(tokens, arguments...);
    }
    Kernel::template staged<Tokens>(arguments...);
    return Tokens;
  }

  // Columns are the outer loop, so that the inputs' share of them stays in L1 for all panels.
  static void staged(const Tile& tile) {
    for (int token = 0; token < tile.tokens; ++token) {
      __builtin_memset(tile.sums + token * kTileStride, 0, sizeof(float) * tile.panels * kPanelRows);
    }
    typename Kernel::Stage stage;
    for (int column = 0; column < tile.columns; column += kStageColumns) {
      const int columns = stage_columns(tile, column);
      const std::byte* first_blocks = tile.weights + column / kStageColumns * std::size_t{kStageBytes};
      for (int panel = 0; panel < tile.panels; ++panel) {
        const std::byte* blocks = first_blocks + panel * tile.panel_bytes;
        const bool last_columns = column + columns == tile.columns;
        const std::byte* next = panel + 1 < tile.panels ? blocks + tile.panel_bytes
                                : last_columns          ? tile.upcoming
                                                        : first_blocks + kStageBytes;
        Kernel::stage(blocks, columns, stage);
        multiply_stage(tile, stage, column, columns, tile.sums + panel * kPanelRows, next);
      }
    }
  }

  // The next stage's weights are requested a few lines for each pass: all at once, they would stall the core.
  HOSTMOE_INLINE static void multiply_stage(const Tile& tile, const typename Kernel::Stage& stage, int column,
                                            int columns, float* sums, const std::byte* next) {
    const int passes = (tile.tokens + Kernel::kTokens - 1) / Kernel::kTokens;
    const int share = kStageBytes / passes + 1;
    int requested = 0;
    for (int pass = 1, token = 0; token < tile.tokens; pass += pass < passes ? 1 : 0) {
      for (; requested < share * pass; requested += kCacheLine) {
        request_line(bits_as<std::uintptr_t>(next) + requested);
      }
      token +=
          staged_tokens(tile.tokens - token, stage, column, columns, tile.inputs + token, sums + token * kTileStride);
    }
  }
};

// The sums of one panel for a few tokens.
template <class Simd, int Tokens>
struct PanelSums {
  typename Simd::F32 at[Tokens][kPanelVectors<Simd>];

  HOSTMOE_INLINE void read(const float* sums) {
    HOSTMOE_EACH_SUM(t, v, Tokens) at[t][v] = load<typename Simd::F32>(sums + offset(t, v));
  }

  HOSTMOE_INLINE void write(float* sums) const {
    HOSTMOE_EACH_SUM(t, v, Tokens) store(sums + offset(t, v), at[t][v]);
  }

  HOSTMOE_INLINE void add_to(float* sums) const {
    HOSTMOE_EACH_SUM(t, v, Tokens) store(sums + offset(t, v), load<typename Simd::F32>(sums + offset(t, v)) + at[t][v]);
  }

 private:
  HOSTMOE_INLINE static int offset(int token, int vector) { return token * kTileStride + vector * Simd::kLanes; }
};

}  // namespace hostmoe::kernels
