#include "kernels/simd/sse4.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {
struct Target : Sse4Simd {};
}  // namespace

extern const KernelTable kPortableTable;
extern const KernelTable kSse4Table = make_table<Target, Own::quantized>(AllFormats{}, &kPortableTable);

}  // namespace hostmoe::kernels
