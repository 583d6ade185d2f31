#include "kernels/simd/avx512_bf16.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : AmxSimd {};
}  // namespace

extern const KernelTable kAvx512VbmiTable;
extern const KernelTable kAmxTable = make_table<Target, Own::nothing>(AllFormats{}, &kAvx512VbmiTable);

}  // namespace hostmoe::kernels
