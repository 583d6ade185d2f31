// The one list of formats. The registry, every target's kernel table, the tests and the benchmarks follow from it.
#pragma once

#include "kernels/formats/bf16.hpp"
#include "kernels/formats/f16.hpp"
#include "kernels/formats/f32.hpp"
#include "kernels/formats/mxfp4.hpp"
#include "kernels/formats/q4_k.hpp"
#include "kernels/formats/q6_k.hpp"
#include "kernels/formats/q8_0.hpp"

namespace hostmoe::kernels {

template <class... Formats>
struct FormatList {};

// In the order of the Format enumerators.
using AllFormats = FormatList<F32Format, F16Format, Bf16Format, Q80Format, Q4KFormat, Q6KFormat, Mxfp4Format>;

}  // namespace hostmoe::kernels
