#include "kernels/simd/avx512_bf16.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx512Bf16Simd {};
}  // namespace

extern const KernelTable kAvx512VbmiTable;
extern const KernelTable kAvx512Bf16Table = make_table<Target, Own::bf16_kernels>(AllFormats{}, &kAvx512VbmiTable);

}  // namespace hostmoe::kernels
