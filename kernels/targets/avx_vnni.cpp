#include "kernels/simd/avx_vnni.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : AvxVnniSimd {};
}  // namespace

extern const KernelTable kAvx2Table;
extern const KernelTable kAvxVnniTable = make_table<Target, Own::integer_kernels>(AllFormats{}, &kAvx2Table);

}  // namespace hostmoe::kernels
