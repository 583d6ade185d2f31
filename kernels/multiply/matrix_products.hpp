// The dot kernel's staged path for Arm's I8MM, whose instruction multiplies 8 columns of two tokens by two rows. A
// vector of sums holds both rows of the first token and then of the second, so weights and activations are staged in
// that order. The arithmetic is that of ByteDots, bit for bit.
#pragma once

#include "kernels/multiply/dot_products.hpp"

namespace hostmoe::kernels {

template <class Simd, int Groups, bool HasMinimum>
struct ByteMatrices {
  using F32 = typename Simd::F32;
  using I32 = typename Simd::I32;
  using U32 = typename Simd::U32;
  static constexpr int kGroups = Groups;
  static constexpr int kSteps = kSliceSteps / 2;
  static constexpr bool kHasMinimum = HasMinimum;

  // The ByteSlices of two tokens.
  struct Slice {
    U32 codes[kSteps];
    U32 starts[Groups];
    F32 unshift;
    F32 factors[HasMinimum ? 1 + Groups : 1];

    HOSTMOE_INLINE void join(const ByteSlice<Simd>& first, const ByteSlice<Simd>& second) {
      HOSTMOE_UNROLL
      for (int step = 0; step < kSteps; step += 2) {
        const auto a = load<U32>(first.codes + 8 * step);
        const auto b = load<U32>(second.codes + 8 * step);
        codes[step] = __builtin_shufflevector(a, b, 0, 1, 4, 5);
        codes[step + 1] = __builtin_shufflevector(a, b, 2, 3, 6, 7);
      }
      unshift = twice<F32>(first.unshift[0], second.unshift[0]);
      factors[0] = twice<F32>(first.scale(), second.scale());
      HOSTMOE_UNROLL
      for (int group = 0; group < Groups; ++group) {
        starts[group] = twice<U32>(first.starts[group][0], second.starts[group][0]);
        if constexpr (HasMinimum) factors[1 + group] = twice<F32>(first.sum(group), second.sum(group));
      }
    }

    template <class Vector>
    HOSTMOE_INLINE static Vector twice(auto first, auto second) {
      return Vector{first, first, second, second};
    }
  };

  HOSTMOE_INLINE static I32 start(const Slice& slice, int group) {
    return bits_as<I32>(Simd::load_splat(&slice.starts[group]));
  }

  HOSTMOE_INLINE static U32 inputs(const Slice& slice, int step) { return slice.codes[step]; }

  HOSTMOE_INLINE static I32 step(I32 sum, U32 codes, U32 inputs, int /*step*/) {
    return Simd::multiply_matrices(sum, inputs, codes);
  }

  HOSTMOE_INLINE static F32 factor(const Slice& slice, int index) { return slice.factors[index]; }

  HOSTMOE_INLINE static F32 scaled(I32 sum, const Slice& slice, F32 scale) {
    auto result = bits_as<F32>(Simd::load_splat(&slice.unshift));
    Simd::accumulate(result, bits_as<F32>(sum), scale);
    return result;
  }

  HOSTMOE_INLINE static void add_minimum(F32& sum, F32 minimum, F32 input_sum, int /*index*/) {
    Simd::accumulate(sum, minimum, input_sum);
  }
};

template <class Simd, int Groups, bool HasMinimum>
class StagedMatrices {
  static_assert(Simd::kLanes == 4 && Simd::kSplatCopies == 4);
  using Dots = ByteMatrices<Simd, Groups, HasMinimum>;
  using F32 = typename Simd::F32;
  using U32 = typename Simd::U32;
  using Half = float __attribute__((vector_size(8)));
  static constexpr int kRowPairs = kPanelRows / 2;

 public:
  static constexpr RegisterShape kShape = Simd::kMatrixShape;
  static_assert(kShape.tokens % 2 == 0);

  // Joined once for all the product's panels. An odd token is its own partner.
  struct Inputs {
    typename Dots::Slice pairs[kMaxTileTokens / 2][kStageSlices];
    int slices;

    [[gnu::noinline]] Inputs(const Product& product, int first_column, int columns) : slices(columns / kSliceColumns) {
      const auto slices_of = [&](int token) {
        return static_cast<const ByteSlice<Simd>*>(product.inputs[token]) + first_column / kSliceColumns;
      };
      for (int token = 0; token < product.tokens; token += 2) {
        const ByteSlice<Simd>* first = slices_of(token);
        const ByteSlice<Simd>* second = slices_of(token + 1 < product.tokens ? token + 1 : token);
        for (int slice = 0; slice < slices; ++slice) pairs[token / 2][slice].join(first[slice], second[slice]);
      }
    }
  };

  struct Stage {
    StagedSlice<Dots, Simd, kRowPairs> slices[kStageSlices];

    HOSTMOE_INLINE void put_codes(int slice, int step, int vector, U32 even, U32 odd) {
      slices[slice].codes[step / 2][2 * vector] = __builtin_shufflevector(even, odd, 0, 4, 1, 5);
      slices[slice].codes[step / 2][2 * vector + 1] = __builtin_shufflevector(even, odd, 2, 6, 3, 7);
    }

    HOSTMOE_INLINE void put_factor(int slice, int kind, int group, int vector, F32 factor) {
      slices[slice].factors[kind][group][2 * vector] = __builtin_shufflevector(factor, factor, 0, 1, 0, 1);
      slices[slice].factors[kind][group][2 * vector + 1] = __builtin_shufflevector(factor, factor, 2, 3, 2, 3);
    }
  };

  template <int Tokens, int Panels>
  [[gnu::noinline]] static void staged(const Stage* stage, const Inputs& from, int token, float* out) {
    constexpr int kPairs = (Tokens + 1) / 2;
    constexpr int kVectors = kShape.vectors;
    for (int first = 0; first < opaque(kRowPairs); first += kVectors) {
      const auto place = [&](int t, int v) { return out + (t < Tokens ? t : t - 1) * kSumsStride + 2 * (first + v); };
      F32 sums[kPairs][kVectors];
      HOSTMOE_EACH(p, v, kPairs, kVectors) {
        sums[p][v] = __builtin_shufflevector(load<Half>(place(2 * p, v)), load<Half>(place(2 * p + 1, v)), 0, 1, 2, 3);
      }
      const typename Dots::Slice* inputs[kPairs];
      HOSTMOE_UNROLL
      for (int p = 0; p < kPairs; ++p) inputs[p] = from.pairs[token / 2 + p];
      const auto* slice = stage->slices;
      const auto* end = slice + from.slices;
      do {
        add_slice<Dots, Simd>(Weights{*slice, first}, inputs, 0, sums);
        advance(inputs, 1);
      } while (++slice != end);
      HOSTMOE_EACH(p, v, kPairs, kVectors) {
        store<Half>(place(2 * p, v), __builtin_shufflevector(sums[p][v], sums[p][v], 0, 1));
        store<Half>(place(2 * p + 1, v), __builtin_shufflevector(sums[p][v], sums[p][v], 2, 3));
      }
    }
  }

 private:
  struct Weights {
    const StagedSlice<Dots, Simd, kRowPairs>& slice;
    int first;

    [[nodiscard]] HOSTMOE_INLINE auto codes(int step, int v) const { return slice.codes[step][first + v]; }
    [[nodiscard]] HOSTMOE_INLINE auto factor(int group, int v) const { return slice.factors[0][group][first + v]; }
    [[nodiscard]] HOSTMOE_INLINE auto minimum(int group, int v) const { return slice.factors[1][group][first + v]; }
  };
};

}  // namespace hostmoe::kernels
