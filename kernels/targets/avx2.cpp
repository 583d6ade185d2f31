#include "kernels/simd/avx2.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx2Simd {};
}  // namespace

extern const KernelTable kAvx2Table = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
