#include "kernels/simd/avx512.hpp"
#include "kernels/tiles/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx512VnniSimd {};
}  // namespace

extern const KernelTable kAvx512Table;
extern const KernelTable kAvx512VnniTable = make_table<Target, Own::integer_tiles>(AllFormats{}, &kAvx512Table);

}  // namespace hostmoe::kernels
