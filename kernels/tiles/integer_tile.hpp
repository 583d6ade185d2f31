// Integer weights times 8-bit activations: exact integer sums within a slice, floats across slices.
#pragma once

#include "kernels/tiles/walk.hpp"

namespace hostmoe::kernels {

template <IntegerFormat F, class Simd>
class IntegerKernel {
  using F32 = typename Simd::F32;
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;
  using Pairs = typename Simd::Pairs;

  static constexpr Coding kCoding = F::kCoding;
  static constexpr int kVectors = kPanelVectors<Simd>;
  static constexpr int kSlices = kBlockSlices<F>;
  static constexpr int kRuns = kSlices / kCoding.run_slices;

  // A group is the part of a slice that has one multiplier. It is summed in 16 bits, unless the sums are wide anyway.
  static constexpr bool kWide = Simd::kWideSums;
  static constexpr int kGroups = kCoding.multipliers == 2 ? 2 : 1;
  static constexpr int kGroupSteps = kSliceSteps / kGroups;
  static constexpr int kGroupLimit = INT16_MAX / (kGroupSteps * 2 * 127);

  // Where the instruction wants unsigned codes, signed ones get a zero point.
  static constexpr int kBias = [] {
    if constexpr (kWide && kCoding.signed_bytes) return Simd::kSignedBias;
    return 0;
  }();

  // Codes without a zero point that are too large for 16 bits are summed as if they had one, which is then taken back.
  static constexpr bool kRecentred = !kWide && kCoding.zero_point == 0 && kCoding.max_code > kGroupLimit;
  static constexpr int kCentre = kRecentred ? kGroupLimit : kCoding.zero_point + kBias;
  static_assert(kWide || (kCentre <= kGroupLimit && kCoding.max_code - kCentre <= kGroupLimit));

  using Scales = BlockScales<F, Simd>[kVectors];

  // A block's codes can be read from two places: here they are decoded from the packed weights on the fly,
  struct PackedCodes {
    static constexpr int kRunSlices = kCoding.run_slices;
    const std::byte* block;
    Prefetcher<Simd>& prefetcher;

    HOSTMOE_INLINE void begin_slice(int slice) {
      // At most two slices' worth at once: longer bursts fill the miss buffers and stall the core.
      if (slice % 2 == 0) prefetcher.template advance<kPackedBlockBytes<F> / kSlices*(kRunSlices > 1 ? 2 : 1)>();
      // Slices of a run load the same words. If the compiler knows, it keeps them, and spills them.
      if constexpr (kRunSlices > 1) block = opaque(block);
    }

    [[nodiscard]] HOSTMOE_INLINE U32 at(int run, int slice, int step, int vector) const {
      return codes_of(block, vector, run, slice, step);
    }
  };

  // and here they have been decoded before, a byte each.
  struct StagedCodes {
    static constexpr int kRunSlices = 1;
    U32 bytes[kSlices][kSliceSteps][kVectors];

    HOSTMOE_INLINE void begin_slice(int /*slice*/) const {}

    [[nodiscard]] HOSTMOE_INLINE U32 at(int run, int /*slice*/, int step, int vector) const {
      return bytes[run][step][vector];
    }
  };

  struct StagedBlock {
    StagedCodes codes;
    Scales scales;
  };

 public:
  static constexpr int kTokens = Simd::kIntegerTokens;

  // Decoding a code twice costs less than storing and loading it. But a long run, unrolled for several tokens,
  // overflows the decoded-instruction cache, and so would a tall tile.
  static constexpr int kDirectTokens = kCoding.run_slices > 2 ? 2 : kTokens <= kEveryHeight ? 2 * kTokens : 4;

  struct Stage {
    StagedBlock blocks[kStageColumns / F::kBlockColumns];
  };

  template <int Tokens>
  [[gnu::noinline]] static void direct(const Tile& tile) {
    const std::byte* block = tile.weights;
    Prefetcher<Simd> prefetcher(tile);
    for (int panel = 0; panel < tile.panels; ++panel) {
      prefetcher.begin_panel(panel);
      Inputs<Tokens> inputs(tile.inputs, 0);
      PanelSums<Simd, Tokens> sums{};
      for (int blocks = tile.columns / F::kBlockColumns; blocks > 0; --blocks, block += kPackedBlockBytes<F>) {
        Scales scales;
        decode_scales(block, scales);
        PackedCodes codes{block, prefetcher};
        add_block(codes, scales, inputs, sums);
      }
      sums.write(tile.sums + panel * kPanelRows);
    }
  }

  [[gnu::noinline]] static void stage(const std::byte* block, int columns, Stage& stage) {
    for (int index = 0; index < columns / F::kBlockColumns; ++index, block += kPackedBlockBytes<F>) {
      StagedBlock& out = stage.blocks[index];
      decode_scales(block, out.scales);
      for (int run = 0; run < kRuns; ++run) {
        HOSTMOE_UNROLL
        for (int i = 0; i < kSliceSteps * kVectors; ++i) {
          U32 codes[kCoding.run_slices];
          HOSTMOE_UNROLL
          for (int slice = 0; slice < kCoding.run_slices; ++slice) {
            codes[slice] = codes_of(block, i % kVectors, run, slice, i / kVectors);
          }
          HOSTMOE_UNROLL
          for (int slice = 0; slice < kCoding.run_slices; ++slice) {
            out.codes.bytes[run * kCoding.run_slices + slice][i / kVectors][i % kVectors] = codes[slice];
          }
        }
      }
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void staged(const Stage& stage, int first_column, int columns, const void* const* tokens,
                                       float* out) {
    Inputs<Tokens> inputs(tokens, first_column / kSliceColumns);
    PanelSums<Simd, Tokens> sums;
    sums.read(out);
    const int blocks = F::kBlockColumns == kStageColumns ? 1 : columns / F::kBlockColumns;
    for (int index = 0; index < blocks; ++index) {
      add_block(stage.blocks[index].codes, stage.blocks[index].scales, inputs, sums);
    }
    sums.write(out);
  }

 private:
  // The current block of each token.
  template <int Tokens>
  struct Inputs {
    const QuantizedSlice* of[Tokens];

    HOSTMOE_INLINE Inputs(const void* const* tokens, int slice) {
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) of[t] = static_cast<const QuantizedSlice*>(tokens[t]) + slice;
    }
  };

  HOSTMOE_INLINE static PackedRows<Simd> rows(const std::byte* block, int vector) {
    return {block, vector * Simd::kLanes};
  }

  HOSTMOE_INLINE static U32 codes_of(const std::byte* block, int vector, int run, int slice, int step) {
    return F::codes(rows(block, vector), run, slice, step) ^ kBias * 0x01010101U;
  }

  // Wide sums are multiplied as floats, which rounds the same and is cheaper. Those take the multipliers' place.
  HOSTMOE_INLINE static void decode_scales(const std::byte* block, Scales& scales) {
    HOSTMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      F::scales(rows(block, v), scales[v]);
      if constexpr (kWide && kCoding.integer_multipliers()) {
        HOSTMOE_UNROLL
        for (int i = 0; i < kSlices * kGroups; ++i) {
          Pairs& multiplier = scales[v].multipliers[i / kGroups][i % kGroups];
          multiplier = bits_as<Pairs>(to_float<Simd>(paired_value<Simd>(multiplier)));
        }
      }
    }
  }

  // Starting from -zero_point * the sum of the inputs turns unsigned codes into signed weights at no cost per step.
  HOSTMOE_INLINE static auto start(const QuantizedSlice& input, int group) {
    if constexpr (kCentre == 0) {
      if constexpr (kWide || kCoding.signed_bytes) {
        return I32{};
      } else {
        return Pairs{};
      }
    } else {
      const auto input_sums =
          bits_as<Pairs>(Simd::broadcast(kGroups == 1 ? input.pair_sums : input.half_pair_sums[group]));
      constexpr auto kMinusCentre = static_cast<std::uint16_t>(-kCentre);
      if constexpr (kWide) {
        return Simd::widen(input_sums, Pairs{} + kMinusCentre);
      } else {
        return input_sums * kMinusCentre;
      }
    }
  }

  HOSTMOE_INLINE static Pairs dot(Pairs sums, U32 codes, const std::int8_t* inputs) {
    return Simd::dot(sums, codes, Simd::broadcast(inputs));
  }
  HOSTMOE_INLINE static I32 dot(I32 sums, U32 codes, const std::int8_t* inputs) {
    if constexpr (kWide) return Simd::dot_wide(sums, codes, inputs);
    return Simd::dot_signed(sums, codes, Simd::broadcast(inputs));
  }

  HOSTMOE_INLINE static I32 finish(I32 sums, const Pairs& multiplier) {
    return !kWide && kCoding.integer_multipliers() ? sums * paired_value<Simd>(multiplier) : sums;
  }
  HOSTMOE_INLINE static I32 finish(Pairs sums, const Pairs& multiplier) {
    return kCoding.integer_multipliers() ? Simd::widen(sums, multiplier) : Simd::widen(sums);
  }

  // The inner loop: a broadcast of four inputs for each token, and a multiply and an add for each vector of rows.
  template <int Tokens, class Codes>
  HOSTMOE_INLINE static void add_group(const Codes& codes, const Scales& scales, const Inputs<Tokens>& inputs, int run,
                                       int slice_in_run, int group, F32 (&in_units)[Tokens][kVectors]) {
    const int slice = run * Codes::kRunSlices + slice_in_run;
    decltype(start(*inputs.of[0], 0)) partial[Tokens][kVectors];
    HOSTMOE_EACH_SUM(t, v, Tokens) partial[t][v] = start(inputs.of[t][slice], group);
    HOSTMOE_UNROLL
    for (int i = 0; i < kGroupSteps; ++i) {
      const int step = group * kGroupSteps + i;
      U32 weights[kVectors];
      HOSTMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = codes.at(run, slice_in_run, step, v);
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const std::int8_t* four_inputs = inputs.of[t][slice].codes + step * kStepColumns;
        HOSTMOE_UNROLL
        for (int v = 0; v < kVectors; ++v) partial[t][v] = dot(partial[t][v], weights[v], four_inputs);
      }
    }
    HOSTMOE_EACH_SUM(t, v, Tokens) {
      const Pairs& multiplier = scales[v].multipliers[slice][group];
      I32 exact = finish(partial[t][v], multiplier);
      if constexpr (kRecentred) exact -= finish(start(inputs.of[t][slice], group), multiplier);
      F32 total = to_float<Simd>(exact);
      if constexpr (kWide && kCoding.integer_multipliers()) total *= bits_as<F32>(multiplier);
      if constexpr (kCoding.float_multipliers) total *= scales[v].factors[slice][group];
      const F32 scale = broadcast_float<Simd>(&inputs.of[t][slice].scale);
      in_units[t][v] = kSlices * kGroups == 1 ? total * scale : Simd::fma(total, scale, in_units[t][v]);
    }
  }

  template <int Tokens, class Codes>
  HOSTMOE_INLINE static void add_block(Codes& codes, const Scales& scales, Inputs<Tokens>& inputs,
                                       PanelSums<Simd, Tokens>& sums) {
    F32 in_units[Tokens][kVectors] = {};
    const int runs = kSlices == Codes::kRunSlices ? 1 : opaque(kSlices / Codes::kRunSlices);
    int run = 0;
    do {
      HOSTMOE_UNROLL
      for (int slice = 0; slice < Codes::kRunSlices; ++slice) {
        codes.begin_slice(slice);
        HOSTMOE_UNROLL
        for (int group = 0; group < kGroups; ++group) add_group(codes, scales, inputs, run, slice, group, in_units);
      }
    } while (++run < runs);
    HOSTMOE_EACH_SUM(t, v, Tokens) sums.at[t][v] = Simd::fma(in_units[t][v], scales[v].unit, sums.at[t][v]);
    if constexpr (kCoding.has_minimum) subtract_minimums(scales, inputs, sums);
    HOSTMOE_UNROLL
    for (int t = 0; t < Tokens; ++t) inputs.of[t] += kSlices;
  }

  template <int Tokens>
  HOSTMOE_INLINE static void subtract_minimums(const Scales& scales, const Inputs<Tokens>& inputs,
                                               PanelSums<Simd, Tokens>& sums) {
    F32 in_units[Tokens][kVectors] = {};
    HOSTMOE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      HOSTMOE_EACH_SUM(t, v, Tokens) {
        const QuantizedSlice& input = inputs.of[t][slice];
        if constexpr (kCoding.half_minimums()) {
          const auto sums_of = [&](int half) { return bits_as<Pairs>(Simd::broadcast(input.half_pair_sums[half])); };
          const I32 exact = Simd::widen(sums_of(0), scales[v].half_minimums[slice][0]) +
                            Simd::widen(sums_of(1), scales[v].half_minimums[slice][1]);
          in_units[t][v] = Simd::fma(to_float<Simd>(exact), broadcast_float<Simd>(&input.scale), in_units[t][v]);
        } else {
          in_units[t][v] = Simd::fma(scales[v].minimums[slice], broadcast_float<Simd>(&input.sum), in_units[t][v]);
        }
      }
    }
    HOSTMOE_EACH_SUM(t, v, Tokens) sums.at[t][v] = Simd::fma(in_units[t][v], -scales[v].minimum_unit, sums.at[t][v]);
  }
};

}  // namespace hostmoe::kernels
