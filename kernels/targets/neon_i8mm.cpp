#include "kernels/simd/neon_i8mm.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : NeonI8mmSimd {};
}  // namespace

extern const KernelTable kNeonDotTable;
extern const KernelTable kNeonI8mmTable = make_table<Target, Own::integer_kernels>(AllFormats{}, &kNeonDotTable);

}  // namespace hostmoe::kernels
