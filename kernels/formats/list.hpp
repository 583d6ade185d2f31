// The one list of formats. The registry, every target's kernel table, the tests and the benchmarks follow from it.
#pragma once

#include <type_traits>

#include "kernels/formats/bf16.hpp"
#include "kernels/formats/f16.hpp"
#include "kernels/formats/f32.hpp"
#include "kernels/formats/fp8.hpp"
#include "kernels/formats/int2_int3.hpp"
#include "kernels/formats/int4.hpp"
#include "kernels/formats/int8.hpp"
#include "kernels/formats/iq1.hpp"
#include "kernels/formats/iq2.hpp"
#include "kernels/formats/iq3.hpp"
#include "kernels/formats/iq4_nl.hpp"
#include "kernels/formats/iq4_xs.hpp"
#include "kernels/formats/mxfp4.hpp"
#include "kernels/formats/nvfp4.hpp"
#include "kernels/formats/q1_q2.hpp"
#include "kernels/formats/q2_k.hpp"
#include "kernels/formats/q3_k.hpp"
#include "kernels/formats/q4_q5.hpp"
#include "kernels/formats/q4_q5_k.hpp"
#include "kernels/formats/q6_k.hpp"
#include "kernels/formats/q8_0.hpp"
#include "kernels/formats/ternary.hpp"

namespace hostmoe::kernels {

template <class... Formats>
struct FormatList {};

// The public ones in the order of the Format enumerators, and then the private forms.
using AllFormats =
    FormatList<F32Format, F16Format, Bf16Format, Q80Format, Q4KFormat, Q6KFormat, Mxfp4Format, Q40Format, Q41Format,
               Q50Format, Q51Format, Q2KFormat, Q3KFormat, Q5KFormat, Iq4NlFormat, Iq4XsFormat, Iq1SFormat, Iq1MFormat,
               Iq2XxsFormat, Iq2XsFormat, Iq2SFormat, Iq3XxsFormat, Iq3SFormat, Nvfp4Format, Fp8Format, Mxfp8Format,
               Int8Format, Int4Format, Q10Format, Q20Format, Tq10Format, Tq20Format, Int2Format, Int3Format,
               Fp8BlockFormat, Int4By128Format, Int4AnyFormat, Int8AnyFormat, Iq1WideFormat, Iq2WideFormat,
               Iq3XxsWideFormat, Iq3SWideFormat>;

template <class Wanted, class... F>
constexpr int index_in(FormatList<F...> /*list*/) {
  int index = 0;
  (void)(... || (std::is_same_v<Wanted, F> || (++index, false)));
  return index;
}

template <class F>
inline constexpr int kFormatIndex = index_in<F>(AllFormats{});

}  // namespace hostmoe::kernels
