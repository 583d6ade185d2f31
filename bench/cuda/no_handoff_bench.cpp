#include "base/errors.hpp"
#include "bench/cuda/handoff_bench.hpp"

namespace hostmoe::bench {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one changes its copy
std::vector<HandoffTiming> time_handoffs(BackendOptions /*options*/, int /*hidden_size*/, int /*top_k*/,
                                         double /*seconds*/) {
  throw unsupported("CUDA is not available: this hostmoe was built without the CUDA Toolkit");
}

}  // namespace hostmoe::bench
