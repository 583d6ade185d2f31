#include "kernels/simd/portable.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : PortableSimd {};
}  // namespace

extern const KernelTable kPortableTable = make_table<Target>(AllFormats{});

}  // namespace hostmoe::kernels
