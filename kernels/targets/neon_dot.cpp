#include "kernels/generic/table.hpp"
#include "kernels/simd/neon.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : NeonDotSimd {};
}  // namespace

extern const KernelTable kNeonDotTable = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
