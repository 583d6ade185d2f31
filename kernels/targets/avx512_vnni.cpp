#include "kernels/simd/avx512.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx512VnniSimd {};
}  // namespace

extern const KernelTable kAvx512Table;
extern const KernelTable kAvx512VnniTable = make_table<Target, Own::integer_kernels>(AllFormats{}, &kAvx512Table);

}  // namespace hostmoe::kernels
