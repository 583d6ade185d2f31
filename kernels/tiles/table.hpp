// Instantiates every kernel for one target.
#pragma once

#include "kernels/formats/list.hpp"
#include "kernels/tiles/convert.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/float_tile.hpp"
#include "kernels/tiles/integer_tile.hpp"
#include "kernels/tiles/quantize.hpp"
#include "kernels/tiles/round_weights.hpp"
#include "kernels/tiles/widen.hpp"

namespace hostmoe::kernels {

template <class F, class Simd>
consteval FormatKernels format_kernels() {
  FormatKernels kernels{};
  if constexpr (CodebookFormat<F>) {
    kernels.widen = widen<F, Simd>;
  } else {
    kernels.multiply_float = TileWalk<F, Simd, FloatKernel<F, Simd>>::run;
    kernels.expand = expand<F, Simd>;
    if constexpr (IntegerFormat<F>) kernels.multiply_quantized = TileWalk<F, Simd, IntegerKernel<F, Simd>>::run;
  }
  return kernels;
}

template <class Simd, class... F>
constexpr FormatKernels kFormatKernels[] = {format_kernels<F, Simd>()...};

// `Simd` must be a type with internal linkage, which all that is instantiated for it then shares.
template <class Simd, class... F>
consteval KernelTable make_table(FormatList<F...> /*formats*/) {
  return {.isa = Simd::kName,
          .lanes = Simd::kLanes,
          .formats = kFormatKernels<Simd, F...>,
          .quantize = quantize<Simd>,
          .activate = activate<Simd>,
          .scale_and_shift = scale_and_shift<Simd>,
          .add_scaled = add_scaled<Simd>,
          .round_weights = round_weights<Simd>,
          .from_f16 = from_f16<Simd>,
          .from_bf16 = from_bf16<Simd>,
          .to_f16 = to_f16<Simd>,
          .to_bf16 = to_bf16<Simd>};
}

}  // namespace hostmoe::kernels
