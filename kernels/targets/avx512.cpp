#include "kernels/simd/avx512.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Avx512Simd {};
}  // namespace

extern const KernelTable kAvx512Table = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
