// Weights of any format times float activations: the kernel for float weights, and for `precise`. walk.hpp drives it.
//
// A chain is a series of additions of which each depends on the one before. Short chains round less than a long one,
// and the core overlaps them, so a row is summed in chains of 16 or 32 columns, which are then added up stage by stage.
#pragma once

#include "kernels/elementwise/inputs.hpp"
#include "kernels/multiply/walk.hpp"
#include "kernels/pack/expand.hpp"

namespace hostmoe::kernels {

// The part that does not depend on the format. A chain has `Chain` columns. If `Scaled`, that is one slice, and its
// sums take the weights' factor in the addition that they need anyway.
template <class Simd, int Chain, bool Scaled>
class FloatProducts {
 public:
  using Inputs = StageInputs;
  static constexpr RegisterShape kShape = Simd::kFloatShape;

  static_assert(!Scaled || Chain == kSliceColumns);

  // A slice's factors follow it like one more column.
  static constexpr int kSliceFloats = (kSliceColumns + (Scaled ? 1 : 0)) * kPanelRows;

  struct Stage {
    alignas(kCacheLine) float weights[kStageSlices * kSliceFloats];
  };

  template <int Tokens, int Panels>
  [[gnu::noinline]] static void staged(const Stage* stages, const Inputs& from, int token, float* out) {
    add_stage<Tokens, Panels * kVectors>(StagedColumns{stages}, from, token, out);
  }

 protected:
  using F32 = typename Simd::F32;
  static constexpr int kVectors = kPanelVectors<Simd>;
  static_assert(kShape.vectors >= kVectors);

  // Columns in the unrolled body. More would overflow the decoded-instruction cache when two threads share a core.
  static constexpr int kBodyColumns = 8;

  struct StagedColumns {
    const std::byte* body;

    HOSTMOE_INLINE explicit StagedColumns(const Stage* stages) : body(reinterpret_cast<const std::byte*>(stages)) {}

    HOSTMOE_INLINE void begin_slice() const {}
    HOSTMOE_INLINE void advance() { body += sizeof(F32) * kVectors * kBodyColumns; }
    [[nodiscard]] HOSTMOE_INLINE F32 factor(int vector) const { return at(0, vector); }
    HOSTMOE_INLINE void end_factors() { body += sizeof(F32) * kVectors; }

    [[nodiscard]] HOSTMOE_INLINE F32 at(int column, int vector) const {
      return load<F32>(body + vector / kVectors * sizeof(Stage) +
                       (column * kVectors + vector % kVectors) * sizeof(F32));
    }
  };

  template <int Tokens, int Vectors>
  HOSTMOE_INLINE static void add_stage(auto source, const Inputs& from, int token, float* out) {
    Sums<Simd, Tokens, Vectors> stage_sums{};
    auto& in_memory = *opaque(&stage_sums);  // the registers are for the chain's sums
    const float* inputs[Tokens];
    HOSTMOE_UNROLL
    for (int t = 0; t < Tokens; ++t) inputs[t] = static_cast<const float*>(from.tokens[token + t]) + from.first_column;
    for (int column = 0, end = from.columns; column < end; column += Chain) {
      if (column % kSliceColumns == 0) source.begin_slice();
      add_chain(source, inputs, in_memory);
    }
    in_memory.add_to(out);
  }

  template <int Tokens, int Vectors>
  HOSTMOE_INLINE static void add_chain(auto& columns, const float* (&inputs)[Tokens],
                                       Sums<Simd, Tokens, Vectors>& out) {
    Sums<Simd, Tokens, Vectors> sums{};
    const std::ptrdiff_t end = opaque(Chain);
    std::ptrdiff_t body = 0;
    do {
      HOSTMOE_UNROLL
      for (int column = 0; column < kBodyColumns; ++column) {
        F32 weights[Vectors];
        HOSTMOE_UNROLL
        for (int v = 0; v < Vectors; ++v) weights[v] = columns.at(column, v);
        HOSTMOE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const auto input = Simd::load_operand(inputs[t] + body, column);
          HOSTMOE_UNROLL
          for (int v = 0; v < Vectors; ++v) Simd::add_product(sums.at[t][v], weights[v], input, column);
        }
      }
      columns.advance();
    } while ((body += kBodyColumns) < end);
    advance(inputs, Chain);
    if constexpr (Scaled) {
      HOSTMOE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const F32 factor = columns.factor(v);
        HOSTMOE_UNROLL
        for (int t = 0; t < Tokens; ++t) out.at[t][v] = Simd::fma(sums.at[t][v], factor, out.at[t][v]);
      }
      columns.end_factors();
    } else {
      HOSTMOE_EACH(t, v, Tokens, Vectors) out.at[t][v] += sums.at[t][v];
    }
  }
};

// Where the weights are as exact as the sums, the sums' rounding is the whole error. Chains of 16 keep it near that of
// a dot product over 16 lanes.
template <class F>
inline constexpr int kChainColumns = requires {
  F::kShortChains;
}
? 16 : kSliceColumns;

template <class F, class Simd>
class FloatKernel : public FloatProducts<Simd, kChainColumns<F>, NeedsFactor<F, Simd>> {
  using Base = FloatProducts<Simd, kChainColumns<F>, NeedsFactor<F, Simd>>;

 public:
  using typename Base::Stage;
  static constexpr const InputCodec* kInput = &kFloatInputs<Simd>;

  // Only the plainest of the direct paths opens its blocks through the feed.
  static constexpr bool kReadsRows = kNeedsNoStage<F> && !IntegerFormat<F> && !NeedsFactor<F, Simd>;

  // Only floats are cheap to decode twice. A stage that is a mere copy pays only by sharing broadcasts between panels:
  // on Skylake-SP from 20 tokens, and a quarter at 64.
  static constexpr int kDirectHeight = Base::kShape.direct_tokens;
  static constexpr int kTokensWithoutCopy = Base::kShape.vectors > Base::kVectors ? 20 : kMaxTileTokens;
  static constexpr int kDirectTokens =
      kNeedsNoStage<F> ? kTokensWithoutCopy : kDirectHeight * (IntegerFormat<F> ? 1 : Base::kShape.direct_passes);

  template <int Tokens, class Feed>
  [[gnu::noinline]] static void direct(const std::byte* block, const StageInputs& from, int token, float* out,
                                       Feed* kept_feed) {
    Feed feed = *kept_feed;  // in registers
    Sums<Simd, Tokens>{}.write(out);
    for (StageInputs inputs = from; inputs.first_column < from.columns; inputs.first_column += kStageColumns) {
      inputs.columns = stage_columns(from.columns, inputs.first_column);
      const int blocks = inputs.columns / F::kBlockColumns;
      if constexpr (IntegerFormat<F>) {
        for (int i = 0; i < blocks; ++i) feed.template advance<kPackedBlockBytes<F>>();
        Stage decoded;
        stage(block, inputs.columns, decoded);
        Base::template staged<Tokens, 1>(&decoded, inputs, token, out);
      } else if constexpr (Tokens * Base::kVectors <= kFewSums && NeedsFactor<F, Simd>) {
        add_stage_in_pairs<Tokens>(block, inputs, token, out, feed);
      } else {
        ColumnSource<F, Simd> source;
        typename Feed::Room room;
        Base::template add_stage<Tokens, Base::kVectors>(PackedColumns<Feed>{block, feed, room, source}, inputs, token,
                                                         out);
      }
      block += blocks * kPackedBlockBytes<F>;
    }
    *kept_feed = feed;
  }

  static void stage(const std::byte* blocks, int columns, Stage& out) {
    if constexpr (NeedsFactor<F, Simd>) {
      stage_with_factors(blocks, columns / kSliceColumns, out.weights);
    } else {
      expand<F, Simd>(blocks, columns, out.weights, kPanelRows);
    }
  }

 private:
  // With so few sums, each multiply-add would wait for the one before, which costs more than reading 8-bit weights. So
  // two slices go side by side.
  static constexpr int kFewSums = 4;

  template <int Tokens>
  HOSTMOE_INLINE static void add_stage_in_pairs(const std::byte* block, const StageInputs& from, int token, float* out,
                                                auto& feed) {
    const float(*inputs[Tokens])[kSliceColumns];
    from.point(token, inputs);
    Sums<Simd, Tokens> sums{};
    int slices = from.columns / kSliceColumns;
    for (; slices >= 2; slices -= 2, block += 2 * kPackedBlockBytes<F>, advance(inputs, 2)) {
      add_slices<2>(block, inputs, sums, feed);
    }
    if (slices > 0) add_slices<1>(block, inputs, sums, feed);
    sums.add_to(out);
  }

  template <int Slices, int Tokens>
  HOSTMOE_INLINE static void add_slices(const std::byte* block, const auto& inputs, Sums<Simd, Tokens>& out,
                                        auto& feed) {
    ColumnSource<F, Simd> sources[Slices];
    const std::byte* columns[Slices];
    HOSTMOE_UNROLL
    for (int s = 0; s < Slices; ++s) columns[s] = sources[s].open(block + s * kPackedBlockBytes<F>);
    Sums<Simd, Tokens> sums[Slices] = {};
    for (int body = 0; body < opaque(kSliceColumns); body += Base::kBodyColumns) {
      feed.template advance<Slices * kPackedBlockBytes<F> * Base::kBodyColumns / kSliceColumns>();
      HOSTMOE_EACH(column, s, Base::kBodyColumns, Slices) {
        const std::byte* first = columns[s] + body * ColumnSource<F, Simd>::kColumnBytes;
        HOSTMOE_EACH(t, v, Tokens, Base::kVectors) {
          Simd::add_product(sums[s].at[t][v], F::column(PackedRows<Simd>{first, v * Simd::kLanes}, column),
                            Simd::load_operand(inputs[t][s] + body, column), column);
        }
      }
    }
    HOSTMOE_EACH(s, v, Slices, Base::kVectors) {
      const auto factor = F::factor(PackedRows<Simd>{block + s * kPackedBlockBytes<F>, v * Simd::kLanes});
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) out.at[t][v] = Simd::fma(sums[s].at[t][v], factor, out.at[t][v]);
    }
  }

  [[gnu::noinline]] static void stage_with_factors(const std::byte* block, int slices, float* out) {
    static_assert(F::kBlockColumns == kSliceColumns);
    for (; slices > 0; --slices, block += kPackedBlockBytes<F>, out += Base::kSliceFloats) {
      expand_floats<F, Simd, false>(block, out, kPanelRows);
      for (int row = 0; row < kPanelRows; row += Simd::kLanes)
        store(out + kSliceColumns * kPanelRows + row, F::factor(PackedRows<Simd>{block, row}));
    }
  }

  // A float format's block is one slice, and starts with its columns.
  template <class Feed>
  struct PackedColumns {
    static constexpr int kBodyBytes = ColumnSource<F, Simd>::kColumnBytes * Base::kBodyColumns;
    const std::byte* next_block;
    Feed& feed;
    typename Feed::Room& room;
    ColumnSource<F, Simd>& source;
    const std::byte* body = nullptr;

    HOSTMOE_INLINE void begin_slice() {
      body = source.open(feed.open(next_block, room));
      next_block += kPackedBlockBytes<F>;
    }

    HOSTMOE_INLINE void advance() {
      feed.template advance<kPackedBlockBytes<F> * Base::kBodyColumns / kSliceColumns>();
      body += kBodyBytes;
    }

    [[nodiscard]] HOSTMOE_INLINE auto at(int column, int vector) const {
      return F::column(PackedRows<Simd>{body, vector * Simd::kLanes}, column);
    }

    [[nodiscard]] HOSTMOE_INLINE auto factor(int vector) const {
      return F::factor(PackedRows<Simd>{next_block - kPackedBlockBytes<F>, vector * Simd::kLanes});
    }

    HOSTMOE_INLINE void end_factors() const {}
  };
};

}  // namespace hostmoe::kernels
