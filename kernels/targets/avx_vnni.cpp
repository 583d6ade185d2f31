#include "kernels/simd/avx_vnni.hpp"
#include "kernels/tiles/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : AvxVnniSimd {};
}  // namespace

extern const KernelTable kAvx2Table;
extern const KernelTable kAvxVnniTable = make_table<Target, Own::integer_tiles>(AllFormats{}, &kAvx2Table);

}  // namespace hostmoe::kernels
