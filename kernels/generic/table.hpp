// Instantiates the kernels of one target.
#pragma once

#include "kernels/formats/list.hpp"
#include "kernels/generic/convert.hpp"
#include "kernels/generic/dot_kernel.hpp"
#include "kernels/generic/epilogue.hpp"
#include "kernels/generic/float_kernel.hpp"
#include "kernels/generic/integer_kernel.hpp"
#include "kernels/generic/loose_walk.hpp"
#include "kernels/generic/matmul_operands.hpp"
#include "kernels/generic/pack.hpp"
#include "kernels/generic/pack_codes.hpp"
#include "kernels/generic/peak.hpp"
#include "kernels/generic/round_weights.hpp"
#include "kernels/generic/row_walk.hpp"
#include "kernels/generic/widen.hpp"

namespace hostmoe::kernels {

// Which kernels a target has of its own. It takes the rest from the tier below it.
enum class Own { all, integer_kernels, widening, bf16_kernels, nothing };

template <class F, class Simd, class Kernel>
HOSTMOE_INLINE constexpr BuiltinKernel builtin_kernel(PeakLoop peak) {
  BuiltinKernel kernel{ProductWalk<F, Simd, Kernel>::run, Kernel::kInput, peak};
  // The portable tier is too slow to wait for memory, and takes the longest to compile.
  constexpr bool kIsPortable = Simd::kLanes < 8 && !Simd::kWideSums;
  if constexpr (Kernel::kReadsRows && !kIsPortable) {
    using Walk = RowWalk<F, Simd, Kernel>;
    kernel.row_tokens = Walk::kTokens;
    // The private forms have no identifier, and no source holds their blocks.
    if constexpr (requires { F::kId; }) kernel.multiply_rows = Walk::run;
    if constexpr (LooseFormat<F>) kernel.multiply_loose = multiply_loose<F, Simd, Kernel, Walk::kTokens>;
  }
  return kernel;
}

template <class F, class Simd, Own Owned>
consteval FormatKernels format_kernels() {
  FormatKernels kernels{};
  if constexpr (Owned == Own::all) kernels.pack = Packer<F, Simd>::pack;
  if constexpr ((Owned == Own::all || Owned == Own::widening) && CodebookFormat<F>) {
    kernels.widen = widen<F, Simd>;
  } else if constexpr (Owned == Own::all) {
    kernels.precise = kernels.usual = builtin_kernel<F, Simd, FloatKernel<F, Simd>>(float_peak<Simd>);
    kernels.expand = expand<F, Simd>;
  }
  if constexpr (IntegerFormat<F> && (Owned == Own::all || Owned == Own::integer_kernels)) {
    if constexpr (Simd::kWideSums) {
      kernels.usual = builtin_kernel<F, Simd, DotKernel<F, Simd, ByteBlock<F, Simd>>>(byte_peak<Simd>);
    } else {
      kernels.usual = builtin_kernel<F, Simd, IntegerKernel<F, Simd>>(byte_peak<Simd>);
    }
  } else if constexpr (Bf16Values<F> && Owned == Own::bf16_kernels) {
    kernels.usual = builtin_kernel<F, Simd, DotKernel<F, Simd, Bf16Block<F, Simd>>>(bf16_peak<Simd>);
  }
  return kernels;
}

template <class Simd, Own Owned, class... F>
constexpr FormatKernels kFormatKernels[] = {format_kernels<F, Simd, Owned>()...};

// `Simd` must be a type with internal linkage, which all that is instantiated for it then shares.
template <class Simd, Own Owned = Own::all, class... F>
consteval KernelTable make_table(FormatList<F...> /*formats*/, const KernelTable* below = nullptr) {
  KernelTable table = {.isa = Simd::kName,
                       .lanes = Simd::kLanes,
                       .own_formats = kFormatKernels<Simd, Owned, F...>,
                       .below = below,
                       .pack_codes = CodePacker<Simd>::pack,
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
