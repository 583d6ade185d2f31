// Builds the table of kernels for one instruction set. Each file in targets/ calls make_table once.
//
// A kernel is a template over a weight format `F`, from formats/, and the traits `Simd` of an instruction set, from
// simd/. Those in multiply/ compute products, those in pack/ rearrange weights, and those in elementwise/ work on
// activations. This is the only place that knows them all, and that chooses a kind of kernel for each format.
#pragma once

#include "kernels/elementwise/convert.hpp"
#include "kernels/elementwise/epilogue.hpp"
#include "kernels/elementwise/matmul_operands.hpp"
#include "kernels/formats/list.hpp"
#include "kernels/multiply/dot_kernel.hpp"
#include "kernels/multiply/float_kernel.hpp"
#include "kernels/multiply/integer_kernel.hpp"
#include "kernels/multiply/loose_feed.hpp"
#include "kernels/multiply/peak.hpp"
#include "kernels/multiply/row_feed.hpp"
#include "kernels/pack/pack_blocks.hpp"
#include "kernels/pack/pack_codes.hpp"
#include "kernels/pack/round_weights.hpp"
#include "kernels/pack/widen.hpp"

namespace hostmoe::kernels {

// Which kernels a target has of its own. It takes the rest from the tier below it. `quantized` stands for the
// integer kernels, widening and packing, which is all that a quantized format needs unless it is to be precise.
enum class Own { all, quantized, integer_kernels, widening, bf16_kernels, nothing };

template <class F, class Simd, class Kernel>
HOSTMOE_INLINE constexpr BuiltinKernel builtin_kernel(PeakLoop peak) {
  BuiltinKernel kernel{ProductWalk<F, Simd, Kernel>::run, Kernel::kInput, peak};
  kernel.direct_tokens = Kernel::kDirectTokens;
  // The portable and sse4 tiers get no feeds, since arithmetic limits them and not memory.
  constexpr bool kIsSlow = Simd::kLanes < 8 && !Simd::kWideSums;
  if constexpr (Kernel::kReadsRows && !kIsSlow) {
    constexpr int kTokens = lesser(Kernel::kDirectHeight, 6);  // With more, packing is a small part of the work.
    kernel.row_tokens = kTokens;
    // The private forms have no identifier, and no source holds their blocks.
    if constexpr (requires { F::kId; }) kernel.multiply_rows = multiply_rows<F, Simd, Kernel, kTokens>;
    if constexpr (LooseFormat<F>) kernel.multiply_loose = multiply_loose<F, Simd, Kernel, kTokens>;
  }
  return kernel;
}

template <class F, class Simd, Own Owned>
consteval FormatKernels format_kernels() {
  FormatKernels kernels{};
  constexpr bool kOwnsQuantized =
      Owned == Own::all || (Owned == Own::quantized && (IntegerFormat<F> || CodebookFormat<F>));
  if constexpr (kOwnsQuantized) kernels.pack = Packer<F, Simd>::pack;
  if constexpr ((kOwnsQuantized || Owned == Own::widening) && CodebookFormat<F>) {
    kernels.widen = widen<F, Simd>;
  } else if constexpr (Owned == Own::all) {
    kernels.precise = kernels.usual = builtin_kernel<F, Simd, FloatKernel<F, Simd>>(float_peak<Simd>);
    kernels.expand = expand<F, Simd>;
  }
  if constexpr (IntegerFormat<F> && (kOwnsQuantized || Owned == Own::integer_kernels)) {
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

// `Simd` must have internal linkage. So then has all that is instantiated for it, which no other target can share.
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
