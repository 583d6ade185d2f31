// The kernel for CPUs with an instruction that adds several products of bytes, or of bf16, to a 32-bit sum. walk.hpp
// drives it. This file turns a format's blocks into codes and factors, and dot_products.hpp multiplies those.
#pragma once

#include "kernels/multiply/dot_products.hpp"
#include "kernels/multiply/matrix_products.hpp"

namespace hostmoe::kernels {

// One vector of rows of an integer format's block.
template <IntegerFormat F, class Simd>
class ByteBlock {
  static constexpr Coding kCoding = F::kCoding;

  // Where the instruction wants unsigned codes, signed ones get a zero point.
  static constexpr int kBias = kCoding.signed_bytes ? Simd::kSignedBias : 0;

  static auto choose_staged() {
    if constexpr (requires { Simd::kMatrixShape; }) {
      return StagedMatrices<Simd, kCoding.groups(), kCoding.has_minimum>{};
    } else {
      return StagedDots<ByteDots<Simd, kCoding.groups(), kCoding.has_minimum>, Simd>{};
    }
  }

 public:
  using Dots = ByteDots<Simd, kCoding.groups(), kCoding.has_minimum>;
  using Staged = decltype(choose_staged());
  static constexpr int kBraidSlices = kCoding.braid_slices;
  static constexpr const InputCodec* kInput =
      &kByteInputs<Simd, kCoding.zero_point + kBias, kCoding.groups(), kCoding.groups(), kCoding.column_stride>;

  HOSTMOE_INLINE void read_scales(PackedRows<Simd> rows) { F::scales(rows, scales_); }

  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int braid, int slice, int step) {
    return F::codes(rows, braid, slice, step) ^ kBias * 0x01010101U;
  }

  [[nodiscard]] HOSTMOE_INLINE auto factor(int slice, int group) const { return scales_.factor(slice, group); }

  [[nodiscard]] HOSTMOE_INLINE auto minimum(int slice, int group) const {
    return -scales_.minimum_unit * scales_.minimums[slice][group];
  }

 private:
  BlockScales<F, Simd> scales_;
};

// The same for a float format whose values are exact in bf16.
template <class F, class Simd>
class Bf16Block {
 public:
  using Dots = Bf16Dots<Simd>;
  using Staged = StagedDots<Dots, Simd>;
  static constexpr int kBraidSlices = 1;
  static constexpr const InputCodec* kInput = &kBf16Inputs<Simd>;

  HOSTMOE_INLINE void read_scales(PackedRows<Simd> rows) {
    if constexpr (requires { F::factor(rows); }) factor_ = F::factor(rows);
  }

  HOSTMOE_INLINE static auto codes(PackedRows<Simd> rows, int /*braid*/, int /*slice*/, int step) {
    return F::bf16_pair(rows, step);
  }

  [[nodiscard]] HOSTMOE_INLINE auto factor(int /*slice*/, int /*group*/) const { return factor_; }

 private:
  typename Simd::F32 factor_ = typename Simd::F32{} + 1.0F;
};

template <class F, class Simd, class Block>
class DotKernel : public Block::Staged {
  using Dots = typename Block::Dots;
  static constexpr int kVectors = kPanelVectors<Simd>;
  static constexpr int kSlices = kBlockSlices<F>;
  static constexpr int kBraidSlices = Block::kBraidSlices;  // a braid is the slices whose codes share bytes
  static constexpr int kBraids = kSlices / kBraidSlices;

 public:
  using typename Block::Staged::Stage;
  static constexpr const InputCodec* kInput = Block::kInput;

  static constexpr bool kReadsRows = true;

  // A long braid, unrolled for many tokens, overflows the decoded-instruction cache.
  static constexpr int kDirectHeight = lesser(Simd::kDotShape.direct_tokens, kBraidSlices > 2 ? 4 : kMaxTileTokens);
  static constexpr int kDirectTokens =
      kNeedsNoStage<F> ? kMaxTileTokens : kDirectHeight * Simd::kDotShape.direct_passes;

  template <int Tokens, class Feed>
  [[gnu::noinline]] static void direct(const std::byte* next, const StageInputs& from, int token, float* out,
                                       Feed* kept_feed) {
    Feed feed = *kept_feed;  // in registers
    const typename Dots::Slice* inputs[Tokens];
    from.point(token, inputs);
    Sums<Simd, Tokens> sums{};
    for (int blocks = from.columns / F::kBlockColumns; blocks > 0; --blocks, next += kPackedBlockBytes<F>) {
      typename Feed::Room room;
      const std::byte* block = feed.open(next, room);
      Block scales[kVectors];
      HOSTMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v].read_scales(rows(Feed::kPacksScales ? block : next, v));
      const int braids = kBraids == 1 ? 1 : opaque(kBraids);
      int braid = 0;
      do {
        HOSTMOE_UNROLL
        for (int slice = 0; slice < kBraidSlices; ++slice) {
          feed.template begin_slice<F, kBraidSlices>(slice);
          // Slices of a braid load the same words. If the compiler knows, it keeps them, and spills them. Only
          // AVX-512 with one token has the registers for that.
          constexpr bool kReloads = kBraidSlices > 1 && (Tokens > 1 || kVectors > 1);
          const PackedSlice weights{kReloads ? opaque(block) : block, scales, kReloads ? opaque(braid) : braid, slice};
          add_slice<Dots, Simd>(weights, inputs, slice, sums.at);
        }
        advance(inputs, kBraidSlices);
      } while (++braid < braids);
    }
    sums.write(out);
    *kept_feed = feed;
  }

  [[gnu::noinline]] static void stage(const std::byte* __restrict block, int columns, Stage& __restrict stage) {
    for (int first = 0; first < columns / kSliceColumns; first += kSlices, block += kPackedBlockBytes<F>) {
      for (int v = 0; v < (kVectors == 1 ? 1 : opaque(kVectors)); ++v) {
        stage_factors(rows(block, v), first, v, stage);
        for (int braid = 0; braid < kBraids; ++braid)
          stage_braid(rows(block, v), first + braid * kBraidSlices, braid, v, stage);
      }
    }
  }

 private:
  struct PackedSlice {
    const std::byte* block;
    const Block* scales;
    int braid;
    int slice;

    [[nodiscard]] HOSTMOE_INLINE auto codes(int step, int v) const {
      return Block::codes(rows(block, v), braid, slice, step);
    }
    [[nodiscard]] HOSTMOE_INLINE auto factor(int group, int v) const {
      return scales[v].factor(braid * kBraidSlices + slice, group);
    }
    [[nodiscard]] HOSTMOE_INLINE auto minimum(int group, int v) const {
      return scales[v].minimum(braid * kBraidSlices + slice, group);
    }
  };

  HOSTMOE_INLINE static PackedRows<Simd> rows(const std::byte* block, int vector) {
    return {block, vector * Simd::kLanes};
  }

  HOSTMOE_INLINE static void stage_factors(PackedRows<Simd> rows, int first_slice, int vector, Stage& stage) {
    Block scales;
    scales.read_scales(rows);
    HOSTMOE_EACH(slice, group, kSlices, Dots::kGroups) {
      stage.put_factor(first_slice + slice, 0, group, vector, scales.factor(slice, group));
      if constexpr (Dots::kHasMinimum)
        stage.put_factor(first_slice + slice, 1, group, vector, scales.minimum(slice, group));
    }
  }

  HOSTMOE_INLINE static void stage_braid(PackedRows<Simd> rows, int first_slice, int braid, int vector, Stage& stage) {
    HOSTMOE_EACH(pair, slice, Dots::kSteps / 2, kBraidSlices) {
      stage.put_codes(first_slice + slice, 2 * pair, vector, Block::codes(rows, braid, slice, 2 * pair),
                      Block::codes(rows, braid, slice, 2 * pair + 1));
    }
  }
};

}  // namespace hostmoe::kernels
