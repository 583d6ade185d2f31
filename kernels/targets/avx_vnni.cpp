#include "kernels/simd/avx_vnni.hpp"
#include "kernels/tiles/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : AvxVnniSimd {};
}  // namespace

extern const KernelTable kAvxVnniTable = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
