#include "kernels/simd/avx512_vbmi.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx512VbmiSimd {};
}  // namespace

extern const KernelTable kAvx512VnniTable;
extern const KernelTable kAvx512VbmiTable = make_table<Target, Own::widening>(AllFormats{}, &kAvx512VnniTable);

}  // namespace hostmoe::kernels
