#include "kernels/simd/neon.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : NeonDotSimd {};
}  // namespace

extern const KernelTable kNeonDotTable = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
