// Instantiates the kernels of one target.
#pragma once

#include "kernels/formats/list.hpp"
#include "kernels/tiles/convert.hpp"
#include "kernels/tiles/dot_tile.hpp"
#include "kernels/tiles/epilogue.hpp"
#include "kernels/tiles/float_tile.hpp"
#include "kernels/tiles/integer_tile.hpp"
#include "kernels/tiles/matmul_operands.hpp"
#include "kernels/tiles/pack.hpp"
#include "kernels/tiles/round_weights.hpp"
#include "kernels/tiles/widen.hpp"

namespace hostmoe::kernels {

// Which tiles a target has of its own. It takes the rest from the tier below it.
enum class Own { all, integer_tiles, bf16_tiles, nothing };

template <class F, class Simd, class Kernel>
constexpr Multiplier kMultiplier = {TileWalk<F, Simd, Kernel>::run, Kernel::kInput};

template <class F, class Simd, Own Tiles>
consteval FormatKernels format_kernels() {
  FormatKernels kernels{};
  if constexpr (Tiles == Own::all) kernels.pack = Packer<F, Simd>::pack;
  if constexpr (Tiles == Own::all && CodebookFormat<F>) {
    kernels.widen = widen<F, Simd>;
  } else if constexpr (Tiles == Own::all) {
    kernels.precise = kernels.usual = kMultiplier<F, Simd, FloatKernel<F, Simd>>;
    kernels.expand = expand<F, Simd>;
  }
  if constexpr (IntegerFormat<F> && (Tiles == Own::all || Tiles == Own::integer_tiles)) {
    if constexpr (Simd::kWideSums) {
      kernels.usual = kMultiplier<F, Simd, DotKernel<F, Simd, ByteBlock<F, Simd>>>;
    } else {
      kernels.usual = kMultiplier<F, Simd, IntegerKernel<F, Simd>>;
    }
  } else if constexpr (Bf16Values<F> && Tiles == Own::bf16_tiles) {
    kernels.usual = kMultiplier<F, Simd, DotKernel<F, Simd, Bf16Block<F, Simd>>>;
  }
  return kernels;
}

template <class Simd, Own Tiles, class... F>
constexpr FormatKernels kFormatKernels[] = {format_kernels<F, Simd, Tiles>()...};

// `Simd` must be a type with internal linkage, which all that is instantiated for it then shares.
template <class Simd, Own Tiles = Own::all, class... F>
consteval KernelTable make_table(FormatList<F...> /*formats*/, const KernelTable* below = nullptr) {
  KernelTable table = {.isa = Simd::kName,
                       .lanes = Simd::kLanes,
                       .own_formats = kFormatKernels<Simd, Tiles, F...>,
                       .below = below,
                       .activate = activate<Simd>,
                       .scale_and_shift = scale_and_shift<Simd>,
                       .add_scaled = add_scaled<Simd>,
                       .round_weights = round_weights<Simd>,
                       .from_f16 = from_f16<Simd>,
                       .from_bf16 = from_bf16<Simd>,
                       .to_f16 = to_f16<Simd>,
                       .to_bf16 = to_bf16<Simd>};
  if constexpr (requires { Simd::kHasAmx; })
    table.matmul = {Simd::kHasAmx, &kBf16Inputs<Simd>, pair_columns<Simd>, split_bytes<Simd>};
  return table;
}

}  // namespace hostmoe::kernels
