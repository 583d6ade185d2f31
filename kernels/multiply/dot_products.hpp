// The dot kernel's inner loops. They know no weight format, only codes and the factors that scale their sums.
//
// A step is one instruction's worth of columns, and a group is the part of a slice (32 columns) that has one factor.
// add_slice is the loop over both. What differs between instructions is in its `Dots` type, which states:
//   Slice, kGroups, kSteps, kHasMinimum   the activations that it reads, and the shape of a slice of weights
//   start                                 a group's sum before its first step
//   inputs, step                          loads a token's operand for one instruction, and runs it
//   factor                                loads the token's scale (index 0), or a group's sum
//   scaled                                a finished sum as a float that lacks only the weights' factor
//   add_minimum                           if the weights have one
#pragma once

#include "kernels/elementwise/inputs.hpp"
#include "kernels/multiply/walk.hpp"

namespace hostmoe::kernels {

// For bytes. A slice takes eight dot products and two multiply-adds, and one more if the weights have a minimum.
template <class Simd, int Groups, bool HasMinimum>
struct ByteDots {
  using Slice = ByteSlice<Simd>;
  using F32 = typename Simd::F32;
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;
  static constexpr int kGroups = Groups;
  static constexpr int kSteps = kSliceSteps;
  static constexpr bool kHasMinimum = HasMinimum;

  HOSTMOE_INLINE static I32 start(const Slice& slice, int group) {
    return bits_as<I32>(Simd::load_splat(slice.starts[group]));
  }

  HOSTMOE_INLINE static auto inputs(const Slice& slice, int step) { return Simd::load_operand(slice.codes, step); }

  HOSTMOE_INLINE static I32 step(I32 sum, U32 codes, U32 inputs, int step) {
    return Simd::dot_bytes(sum, codes, inputs, step);
  }

  HOSTMOE_INLINE static auto factor(const Slice& slice, int index) { return Simd::load_operand(slice.factors, index); }

  // The sum began at kRoundingShift's bits. That cancels exactly here, so this rounds like converting and scaling.
  HOSTMOE_INLINE static F32 scaled(I32 sum, const Slice& slice, U32 scale) {
    auto result = bits_as<F32>(Simd::load_splat(slice.unshift));
    Simd::add_product(result, bits_as<F32>(sum), scale, 0);
    return result;
  }

  HOSTMOE_INLINE static void add_minimum(F32& sum, F32 minimum, U32 input_sum, int index) {
    Simd::add_product(sum, minimum, input_sum, index);
  }
};

template <class Simd>
struct Bf16Dots {
  using Slice = std::uint32_t[kSliceColumns / 2];
  using F32 = typename Simd::F32;
  using U32 = typename Simd::U32;
  static constexpr int kGroups = 1;
  static constexpr int kSteps = kSliceColumns / 2;
  static constexpr bool kHasMinimum = false;

  HOSTMOE_INLINE static F32 start(const Slice& /*slice*/, int /*group*/) { return F32{}; }

  HOSTMOE_INLINE static U32 inputs(const Slice& slice, int step) { return Simd::broadcast(&slice[step]); }

  HOSTMOE_INLINE static F32 step(F32 sum, U32 pairs, U32 inputs, int /*step*/) {
    return Simd::dot_bf16(sum, pairs, inputs);
  }

  HOSTMOE_INLINE static U32 factor(const Slice& /*slice*/, int /*index*/) { return U32{}; }
  HOSTMOE_INLINE static F32 scaled(F32 sum, const Slice& /*slice*/, U32 /*scale*/) { return sum; }
};

// Adds one slice of each token's products to its sums. `weights` offers codes(step, vector), factor(group, vector) and
// minimum(group, vector).
template <class Dots, class Simd, int Tokens, int Vectors>
HOSTMOE_INLINE void add_slice(const auto& weights, const typename Dots::Slice* const (&inputs)[Tokens], int slice,
                              typename Simd::F32 (&sums)[Tokens][Vectors]) {
  constexpr int kGroupSteps = Dots::kSteps / Dots::kGroups;
  HOSTMOE_UNROLL
  for (int group = 0; group < Dots::kGroups; ++group) {
    decltype(Dots::start(*inputs[0], 0)) partial[Tokens][Vectors];
    HOSTMOE_EACH(t, v, Tokens, Vectors) partial[t][v] = Dots::start(inputs[t][slice], group);
    HOSTMOE_UNROLL
    for (int i = 0; i < kGroupSteps; ++i) {
      const int step = group * kGroupSteps + i;
      typename Simd::U32 codes[Vectors];
      HOSTMOE_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = weights.codes(step, v);
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto operand = Dots::inputs(inputs[t][slice], step);
        HOSTMOE_UNROLL
        for (int v = 0; v < Vectors; ++v) partial[t][v] = Dots::step(partial[t][v], codes[v], operand, step);
      }
    }
    typename Simd::F32 factors[Vectors];
    HOSTMOE_UNROLL
    for (int v = 0; v < Vectors; ++v) factors[v] = weights.factor(group, v);
    HOSTMOE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto scale = Dots::factor(inputs[t][slice], 0);
      HOSTMOE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Simd::accumulate(sums[t][v], Dots::scaled(partial[t][v], inputs[t][slice], scale), factors[v]);
      }
    }
    if constexpr (Dots::kHasMinimum) {
      HOSTMOE_UNROLL
      for (int v = 0; v < Vectors; ++v) factors[v] = weights.minimum(group, v);
      HOSTMOE_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto input_sum = Dots::factor(inputs[t][slice], 1 + group);
        HOSTMOE_UNROLL
        for (int v = 0; v < Vectors; ++v) Dots::add_minimum(sums[t][v], factors[v], input_sum, 1 + group);
      }
    }
  }
}

// One slice of a panel, decoded.
template <class Dots, class Simd, int Vectors = kPanelVectors<Simd>>
struct StagedSlice {
  typename Simd::U32 codes[Dots::kSteps][Vectors];
  typename Simd::F32 factors[Dots::kHasMinimum ? 2 : 1][Dots::kGroups][Vectors];  // and the minimums
};

template <class Dots, class Simd>
class StagedDots {
 public:
  static constexpr RegisterShape kShape = Simd::kDotShape;
  using Inputs = StageInputs;

  struct Stage {
    StagedSlice<Dots, Simd> slices[kStageSlices];

    HOSTMOE_INLINE void put_codes(int slice, int step, int vector, typename Simd::U32 even, typename Simd::U32 odd) {
      slices[slice].codes[step][vector] = even;
      slices[slice].codes[step + 1][vector] = odd;
    }

    HOSTMOE_INLINE void put_factor(int slice, int kind, int group, int vector, typename Simd::F32 factor) {
      slices[slice].factors[kind][group][vector] = factor;
    }
  };

  template <int Tokens, int Panels>
  [[gnu::noinline]] static void staged(const Stage* stages, const Inputs& from, int token, float* out) {
    constexpr int kAll = Panels * kPanelVectors<Simd>;
    constexpr int kVectors = kShape.vectors < kAll ? kShape.vectors : kAll;
    for (int first = 0; first < (kVectors == kAll ? kAll : opaque(kAll)); first += kVectors) {
      const typename Dots::Slice* inputs[Tokens];
      from.point(token, inputs);
      Sums<Simd, Tokens, kVectors> sums;
      sums.read(out + first * Simd::kLanes);
      const StagedSlice<Dots, Simd>* slice = stages->slices;
      const auto* end = slice + from.columns / kSliceColumns;
      do {
        add_slice<Dots, Simd>(Weights{slice, first}, inputs, 0, sums.at);
        advance(inputs, 1);
      } while (++slice != end);
      sums.write(out + first * Simd::kLanes);
    }
  }

 private:
  struct Weights {
    const StagedSlice<Dots, Simd>* in_first_panel;
    int first;

    [[nodiscard]] HOSTMOE_INLINE auto codes(int step, int v) const { return slice(v).codes[step][vector(v)]; }
    [[nodiscard]] HOSTMOE_INLINE auto factor(int group, int v) const { return slice(v).factors[0][group][vector(v)]; }
    [[nodiscard]] HOSTMOE_INLINE auto minimum(int group, int v) const { return slice(v).factors[1][group][vector(v)]; }

    [[nodiscard]] HOSTMOE_INLINE int vector(int v) const { return first + v % kPanelVectors<Simd>; }
    [[nodiscard]] HOSTMOE_INLINE const auto& slice(int v) const {
      const auto* bytes = reinterpret_cast<const std::byte*>(in_first_panel) + v / kPanelVectors<Simd> * sizeof(Stage);
      return *reinterpret_cast<const StagedSlice<Dots, Simd>*>(bytes);
    }
  };
};

}  // namespace hostmoe::kernels
