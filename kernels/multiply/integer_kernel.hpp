// Integer weights times 8-bit activations, for CPUs without a dot product instruction. walk.hpp drives it.
//
// The 32 columns of a slice share an activation scale, so their products are summed exactly, as integers, and only that
// sum becomes a float. These CPUs sum in 16 bits. Where a whole slice could overflow that, it is summed in two or four
// chains: series of additions of which each depends on the one before.
#pragma once

#include <type_traits>

#include "kernels/elementwise/inputs.hpp"
#include "kernels/multiply/walk.hpp"

namespace hostmoe::kernels {

template <IntegerFormat F, class Simd>
class IntegerKernel {
  using F32 = typename Simd::F32;
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;
  using Pairs = typename Simd::Pairs;

  static constexpr Coding kCoding = F::kCoding;
  using Slice = std::conditional_t<kCoding.signed_bytes, SplitSlice, ByteSlice<Simd>>;
  static constexpr int kVectors = kPanelVectors<Simd>;
  static constexpr bool kIsNarrow = kVectors >= 4;  // Its loops are twice as long as AVX2's, or more.
  static constexpr int kSlices = kBlockSlices<F>;
  static constexpr int kBraids = kSlices / kCoding.braid_slices;

  static constexpr int kGroups = kCoding.groups();

  // Chains are as long as they can be without overflowing their two 16-bit sums.
  static constexpr int kLargestWeight =
      kCoding.max_code > 2 * kCoding.zero_point ? kCoding.max_code - kCoding.zero_point : kCoding.zero_point;
  static constexpr int kLargestSliceSum = kSliceColumns / 2 * 127 * kLargestWeight;
  static constexpr int kChains = kLargestSliceSum <= INT16_MAX ? kGroups : kLargestSliceSum <= 2 * INT16_MAX ? 2 : 4;
  static constexpr int kChainSteps = kSliceSteps / kChains;
  static_assert(kLargestSliceSum <= kChains * INT16_MAX && kCoding.max_code < 128);

  // These many chains are added as integers, and then scaled together.
  static constexpr int kScaledChains = kCoding.float_multipliers ? kChains / kGroups : kChains;

  using Scales = BlockScales<F, Simd>[kVectors];

  // The current block of each token.
  template <int Tokens>
  using Slices = const Slice* [Tokens];

  // A block's codes can be read from two places: here they are decoded from the packed weights on the fly,
  template <class Feed>
  struct PackedCodes {
    static constexpr int kBraidSlices = kCoding.braid_slices;
    const std::byte* block;
    Feed& feed;

    HOSTMOE_INLINE void begin_slice(int slice) {
      feed.template begin_slice<F, kBraidSlices>(slice);
      // Slices of a braid load the same words. If the compiler knows, it keeps them, and spills them.
      if constexpr (kBraidSlices > 1) block = opaque(block);
    }

    [[nodiscard]] HOSTMOE_INLINE U32 at(int braid, int slice, int step, int vector) const {
      return F::codes(rows(block, vector), braid, slice, step);
    }
  };

  // and here they have been decoded before, a byte each.
  struct StagedCodes {
    static constexpr int kBraidSlices = 1;
    U32 bytes[kSlices][kSliceSteps][kVectors];

    HOSTMOE_INLINE void begin_slice(int /*slice*/) const {}

    [[nodiscard]] HOSTMOE_INLINE U32 at(int braid, int /*slice*/, int step, int vector) const {
      return bytes[braid][step][vector];
    }
  };

  struct StagedBlock {
    StagedCodes codes;
    Scales scales;
  };

 public:
  using Inputs = StageInputs;
  static constexpr RegisterShape kShape = Simd::kIntegerShape;
  static_assert(kShape.vectors == kVectors);
  static_assert(!kCoding.signed_bytes || (kChains == 1 && kCoding.column_stride == 1));
  static constexpr int kStarts = kCoding.zero_point == 0 ? kGroups : kChains;
  static constexpr const InputCodec* kInput =
      kCoding.signed_bytes ? &kSplitInputs<Simd>
                           : &kByteInputs<Simd, kCoding.zero_point, kGroups, kStarts, kCoding.column_stride>;

  static constexpr bool kReadsRows = true;

  // A braid is the slices whose codes share bytes. A long one is dear to decode twice and, unrolled for several tokens,
  // overflows the decoded-instruction cache.
  static constexpr int kLongBraidHeight = kIsNarrow ? 1 : kCoding.braid_slices <= 4 ? 3 : 2;
  static constexpr int kDirectHeight =
      kCoding.braid_slices <= 2 ? kShape.direct_tokens : lesser(Simd::kIntegerShape.direct_tokens, kLongBraidHeight);
  // With six bits a weight, memory takes long enough to hide a second decoding, which a stage in memory cannot do.
  static constexpr int kLongBraidPasses = !kIsNarrow && F::kBlockBytes * 8 >= F::kBlockColumns * 6 ? 2 : 1;
  static constexpr int kDirectTokens =
      kDirectHeight * (kCoding.braid_slices <= 2 ? kShape.direct_passes : kLongBraidPasses);

  struct Stage {
    StagedBlock blocks[kStageColumns / F::kBlockColumns];
  };

  template <int Tokens, class Feed>
  [[gnu::noinline]] static void direct(const std::byte* next, const StageInputs& from, int token, float* out,
                                       Feed* kept_feed) {
    Feed feed = *kept_feed;  // in registers
    Slices<Tokens> inputs;
    from.point(token, inputs);
    Sums<Simd, Tokens> sums{};
    for (int blocks = from.columns / F::kBlockColumns; blocks > 0; --blocks, next += kPackedBlockBytes<F>) {
      typename Feed::Room room;
      const std::byte* block = feed.open(next, room);
      Scales scales;
      decode_scales(Feed::kPacksScales ? block : next, scales);
      PackedCodes<Feed> codes{block, feed};
      add_block(codes, scales, inputs, sums);
    }
    sums.write(out);
    *kept_feed = feed;
  }

  [[gnu::noinline]] static void stage(const std::byte* block, int columns, Stage& stage) {
    for (int index = 0; index < columns / F::kBlockColumns; ++index, block += kPackedBlockBytes<F>) {
      StagedBlock& out = stage.blocks[index];
      decode_scales(block, out.scales);
      for (int braid = 0; braid < kBraids; ++braid) {
        HOSTMOE_UNROLL
        for (int i = 0; i < kSliceSteps * kVectors; ++i) {
          U32 codes[kCoding.braid_slices];
          HOSTMOE_UNROLL
          for (int slice = 0; slice < kCoding.braid_slices; ++slice) {
            codes[slice] = F::codes(rows(block, i % kVectors), braid, slice, i / kVectors);
          }
          HOSTMOE_UNROLL
          for (int slice = 0; slice < kCoding.braid_slices; ++slice) {
            out.codes.bytes[braid * kCoding.braid_slices + slice][i / kVectors][i % kVectors] = codes[slice];
          }
        }
      }
    }
  }

  template <int Tokens, int Panels>
  [[gnu::noinline]] static void staged(const Stage* stage, const Inputs& from, int token, float* out) {
    Slices<Tokens> inputs;
    from.point(token, inputs);
    Sums<Simd, Tokens> sums;
    sums.read(out);
    const int blocks = F::kBlockColumns == kStageColumns ? 1 : from.columns / F::kBlockColumns;
    for (int index = 0; index < blocks; ++index) {
      add_block(stage->blocks[index].codes, stage->blocks[index].scales, inputs, sums);
    }
    sums.write(out);
  }

 private:
  HOSTMOE_INLINE static PackedRows<Simd> rows(const std::byte* block, int vector) {
    return {block, vector * Simd::kLanes};
  }

  HOSTMOE_INLINE static void decode_scales(const std::byte* block, Scales& scales) {
    HOSTMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) F::scales(rows(block, v), scales[v]);
  }

  HOSTMOE_INLINE static auto start(const Slice& input, int chain) {
    if constexpr (kCoding.signed_bytes) {
      return bits_as<I32>(Simd::broadcast(&input.start));
    } else if constexpr (kCoding.zero_point == 0) {
      return Pairs{};
    } else {
      return bits_as<Pairs>(Simd::broadcast(input.starts[chain]));
    }
  }

  HOSTMOE_INLINE static void add_step(I32 (&sums)[kVectors], const U32 (&codes)[kVectors], const Slice& input,
                                      int step) {
    const U32 magnitudes = Simd::broadcast(input.magnitudes + step * kStepColumns);
    const U32 signs = Simd::broadcast(input.signs + step * kStepColumns);
    HOSTMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = Simd::dot_signed(sums[v], codes[v] ^ signs, magnitudes);
  }

  HOSTMOE_INLINE static void add_step(Pairs (&sums)[kVectors], const U32 (&codes)[kVectors], const Slice& input,
                                      int step) {
    const U32 four_inputs = Simd::broadcast(input.codes + step * kStepColumns);
    HOSTMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = Simd::dot(sums[v], codes[v], four_inputs);
  }

  HOSTMOE_INLINE static I32 finish(I32 sums, const Pairs& multiplier) {
    return kCoding.integer_multipliers() ? sums * paired_value<Simd>(multiplier) : sums;
  }
  HOSTMOE_INLINE static I32 finish(Pairs sums, const Pairs& multiplier) {
    return kCoding.integer_multipliers() ? Simd::widen(sums, multiplier) : Simd::widen(sums);
  }

  // The inner loop: a broadcast of four inputs for each token, and a multiply and an add for each vector of rows.
  template <int Tokens, class Codes>
  HOSTMOE_INLINE static void add_chain(const Codes& codes, const Scales& scales, const Slices<Tokens>& inputs,
                                       int braid, int slice_in_braid, int chain, I32 (&exact)[Tokens][kVectors]) {
    const int slice = braid * Codes::kBraidSlices + slice_in_braid;
    decltype(start(*inputs[0], 0)) partial[Tokens][kVectors];
    HOSTMOE_EACH(t, v, Tokens, kVectors) partial[t][v] = start(inputs[t][slice], chain);
    HOSTMOE_UNROLL
    for (int i = 0; i < kChainSteps; ++i) {
      const int step = chain * kChainSteps + i;
      U32 weights[kVectors];
      HOSTMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = codes.at(braid, slice_in_braid, step, v);
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) add_step(partial[t], weights, inputs[t][slice], step);
    }
    HOSTMOE_EACH(t, v, Tokens, kVectors)
      exact[t][v] += finish(partial[t][v], scales[v].multipliers[slice][chain * kGroups / kChains]);
  }

  template <int Tokens, class Codes>
  HOSTMOE_INLINE static void add_chains(const Codes& codes, const Scales& scales, const Slices<Tokens>& inputs,
                                        int braid, int slice_in_braid, int first, F32 (&in_units)[Tokens][kVectors]) {
    const int slice = braid * Codes::kBraidSlices + slice_in_braid;
    I32 exact[Tokens][kVectors] = {};
    HOSTMOE_UNROLL
    for (int i = 0; i < kScaledChains; ++i) add_chain(codes, scales, inputs, braid, slice_in_braid, first + i, exact);
    HOSTMOE_EACH(t, v, Tokens, kVectors) {
      F32 total = to_float<Simd>(exact[t][v]);
      if constexpr (kCoding.float_multipliers) total *= scales[v].factors[slice][first * kGroups / kChains];
      const F32 scale = broadcast_float<Simd>(&inputs[t][slice].scale());
      in_units[t][v] = kSlices * kChains == kScaledChains ? total * scale : Simd::fma(total, scale, in_units[t][v]);
    }
  }

  template <int Tokens, class Codes>
  HOSTMOE_INLINE static void add_block(Codes& codes, const Scales& scales, Slices<Tokens>& inputs,
                                       Sums<Simd, Tokens>& sums) {
    F32 in_units[Tokens][kVectors] = {};
    // With one token and wide vectors, a whole block fits the decoded-instruction cache. Unrolled, its shifts are
    // constants.
    constexpr int kAllBraids = kSlices / Codes::kBraidSlices;
    constexpr int kUnrolledBraids = Tokens == 1 && !kIsNarrow && Codes::kBraidSlices > 1 ? kAllBraids : 1;
    const int braids = kAllBraids == kUnrolledBraids ? kAllBraids : opaque(kAllBraids);
    int first = 0;
    do {
      HOSTMOE_EACH(braid, slice, kUnrolledBraids, Codes::kBraidSlices) {
        codes.begin_slice(slice);
        HOSTMOE_UNROLL
        for (int chain = 0; chain < kChains; chain += kScaledChains)
          add_chains(codes, scales, inputs, kAllBraids == kUnrolledBraids ? braid : first, slice, chain, in_units);
      }
    } while ((first += kUnrolledBraids) < braids);
    HOSTMOE_EACH(t, v, Tokens, kVectors) sums.at[t][v] = Simd::fma(in_units[t][v], scales[v].unit, sums.at[t][v]);
    if constexpr (kCoding.has_minimum) subtract_minimums(scales, inputs, sums);
    advance(inputs, kSlices);
  }

  template <int Tokens>
  HOSTMOE_INLINE static void subtract_minimums(const Scales& scales, const Slices<Tokens>& inputs,
                                               Sums<Simd, Tokens>& sums) {
    F32 in_units[Tokens][kVectors] = {};
    HOSTMOE_EACH(slice, group, kSlices, kGroups) {
      HOSTMOE_EACH(t, v, Tokens, kVectors) {
        const F32 input_sum = broadcast_float<Simd>(&inputs[t][slice].sum(group));
        in_units[t][v] = Simd::fma(scales[v].minimums[slice][group], input_sum, in_units[t][v]);
      }
    }
    HOSTMOE_EACH(t, v, Tokens, kVectors)
      sums.at[t][v] = Simd::fma(in_units[t][v], -scales[v].minimum_unit, sums.at[t][v]);
  }
};

}  // namespace hostmoe::kernels
