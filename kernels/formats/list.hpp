// The one list of formats. The registry, every target's kernel table, the tests and the benchmarks follow from it.
#pragma once

#include "kernels/formats/bf16.hpp"
#include "kernels/formats/f16.hpp"
#include "kernels/formats/f32.hpp"
#include "kernels/formats/iq4_nl.hpp"
#include "kernels/formats/iq4_xs.hpp"
#include "kernels/formats/mxfp4.hpp"
#include "kernels/formats/q2_k.hpp"
#include "kernels/formats/q3_k.hpp"
#include "kernels/formats/q4_q5.hpp"
#include "kernels/formats/q4_q5_k.hpp"
#include "kernels/formats/q6_k.hpp"
#include "kernels/formats/q8_0.hpp"

namespace hostmoe::kernels {

template <class... Formats>
struct FormatList {};

// In the order of the Format enumerators.
using AllFormats =
    FormatList<F32Format, F16Format, Bf16Format, Q80Format, Q4KFormat, Q6KFormat, Mxfp4Format, Q40Format, Q41Format,
               Q50Format, Q51Format, Q2KFormat, Q3KFormat, Q5KFormat, Iq4NlFormat, Iq4XsFormat>;

}  // namespace hostmoe::kernels
