// Weights of any format times float activations.
#pragma once

#include "kernels/tiles/expand.hpp"
#include "kernels/tiles/walk.hpp"

namespace hostmoe::kernels {

// The part that does not depend on the format.
template <class Simd>
class FloatProducts {
 public:
  static constexpr int kTokens = Simd::kFloatTokens;

  struct Stage {
    alignas(kCacheLine) float weights[kStageColumns * kPanelRows];
  };

  template <int Tokens>
  [[gnu::noinline]] static void staged(const Stage& stage, int first_column, int columns, const void* const* inputs,
                                       float* out) {
    add_stage<Tokens>(StagedColumns{stage.weights}, inputs, first_column, columns, out);
  }

 protected:
  using F32 = typename Simd::F32;
  static constexpr int kVectors = kPanelVectors<Simd>;

  // Columns in the unrolled body. More would overflow the decoded-instruction cache when two threads share a core.
  static constexpr int kBodyColumns = 8;

  struct StagedColumns {
    const float* body;

    HOSTMOE_INLINE void begin_slice() const {}
    HOSTMOE_INLINE void advance() { body += kBodyColumns * kPanelRows; }

    [[nodiscard]] HOSTMOE_INLINE F32 at(int column, int vector) const {
      return load<F32>(body + column * kPanelRows + vector * Simd::kLanes);
    }
  };

  // Slices and stages are each summed from zero: short chains round less than a long one, and the core overlaps them.
  template <int Tokens, class Columns>
  HOSTMOE_INLINE static void add_stage(Columns source, const void* const* tokens, int first, int columns, float* out) {
    PanelSums<Simd, Tokens> stage_sums{};
    auto& in_memory = *opaque(&stage_sums);  // the registers are for the slice's sums
    for (int column = first; column < first + columns; column += kSliceColumns)
      add_slice(source, tokens, column, in_memory);
    in_memory.add_to(out);
  }

  template <int Tokens, class Columns>
  HOSTMOE_INLINE static void add_slice(Columns& columns, const void* const* tokens, int first_column,
                                       PanelSums<Simd, Tokens>& out) {
    const float* inputs[Tokens];
    HOSTMOE_UNROLL
    for (int t = 0; t < Tokens; ++t) inputs[t] = static_cast<const float*>(tokens[t]) + first_column;
    PanelSums<Simd, Tokens> sums{};
    const int end = opaque(kSliceColumns);
    int body = 0;
    columns.begin_slice();
    do {
      HOSTMOE_UNROLL
      for (int column = 0; column < kBodyColumns; ++column) {
        F32 weights[kVectors];
        HOSTMOE_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = columns.at(column, v);
        HOSTMOE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const float* input = inputs[t] + body + column;
          HOSTMOE_UNROLL
          for (int v = 0; v < kVectors; ++v) Simd::add_product(sums.at[t][v], weights[v], input);
        }
      }
      columns.advance();
    } while ((body += kBodyColumns) < end);
    HOSTMOE_EACH_SUM(t, v, Tokens) out.at[t][v] += sums.at[t][v];
  }
};

template <class F, class Simd>
class FloatKernel : public FloatProducts<Simd> {
  using Base = FloatProducts<Simd>;

 public:
  using typename Base::Stage;

  // Only floats are cheap to decode twice.
  static constexpr int kDirectTokens = Base::kTokens > kEveryHeight ? kEveryHeight
                                                                    : (IntegerFormat<F> ? 1 : 2) * Base::kTokens;

  template <int Tokens>
  [[gnu::noinline]] static void direct(const Tile& tile) {
    const std::byte* block = tile.weights;
    Prefetcher<Simd> prefetcher(tile);
    for (int panel = 0; panel < tile.panels; ++panel) {
      prefetcher.begin_panel(panel);
      float* out = tile.sums + panel * kPanelRows;
      PanelSums<Simd, Tokens>{}.write(out);
      for (int first = 0; first < tile.columns; first += kStageColumns) {
        const int columns = stage_columns(tile, first);
        const int blocks = columns / F::kBlockColumns;
        if constexpr (IntegerFormat<F>) {
          for (int i = 0; i < blocks; ++i) prefetcher.template advance<kPackedBlockBytes<F>>();
          Stage decoded;
          stage(block, columns, decoded);
          Base::template staged<Tokens>(decoded, first, columns, tile.inputs, out);
        } else {
          Base::template add_stage<Tokens>(PackedColumns{block, prefetcher}, tile.inputs, first, columns, out);
        }
        block += blocks * kPackedBlockBytes<F>;
      }
    }
  }

  static void stage(const std::byte* blocks, int columns, Stage& out) {
    expand<F, Simd>(blocks, columns, out.weights, kPanelRows);
  }

 private:
  // A float format's block is one slice, and starts with its columns.
  struct PackedColumns {
    static constexpr int kBodyBytes = F::kBlockBytes / kSliceColumns * kPanelRows * Base::kBodyColumns;
    const std::byte* next_block;
    Prefetcher<Simd>& prefetcher;
    const std::byte* body = nullptr;
    FloatColumns<F, Simd> vectors[Base::kVectors] = {};

    HOSTMOE_INLINE void begin_slice() {
      body = next_block;
      next_block += kPackedBlockBytes<F>;
      HOSTMOE_UNROLL
      for (int v = 0; v < Base::kVectors; ++v) vectors[v] = FloatColumns<F, Simd>({body, v * Simd::kLanes});
    }

    HOSTMOE_INLINE void advance() {
      prefetcher.template advance<kPackedBlockBytes<F> * Base::kBodyColumns / kSliceColumns>();
      body += kBodyBytes;
    }

    [[nodiscard]] HOSTMOE_INLINE auto at(int column, int vector) const {
      return vectors[vector].at({body, vector * Simd::kLanes}, column);
    }
  };
};

}  // namespace hostmoe::kernels
