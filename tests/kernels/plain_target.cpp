// The real kernels over plain C++ traits in the shapes of instruction sets that this machine may lack, so that
// sanitizers and guard pages see those paths on every machine.
#include "kernels/simd/plain_dots.hpp"
#include "kernels/table.hpp"

namespace hostmoe::kernels {
namespace {

struct LikeNeon : PlainDotSimd<4, 0, 4> {
  static constexpr const char* kName = "plain4_dot";
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 4, .direct_tokens = 1, .direct_passes = 2};
};

struct LikeI8mm : LikeNeon {
  static constexpr const char* kName = "plain4_matrix";
  static constexpr RegisterShape kMatrixShape = {.vectors = 4, .tokens = 6, .direct_tokens = 1, .direct_passes = 2};
};

struct LikeAvxVnni : PlainDotSimd<8, 128, 1> {
  static constexpr const char* kName = "plain8_dot";
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 3, .direct_tokens = 1, .direct_passes = 2};
};

struct LikeAvx512 : PlainSimd<16> {
  static constexpr const char* kName = "plain16";
  static constexpr RegisterShape kFloatShape = {.vectors = 2, .tokens = 2, .direct_tokens = 2, .direct_passes = 2};
};

struct LikeAvx512Vnni : PlainDotSimd<16, 128, 1> {
  static constexpr const char* kName = "plain16_dot";
  static constexpr RegisterShape kDotShape = {.vectors = 2, .tokens = 6, .direct_tokens = 2, .direct_passes = 2};
};

struct LikeAvx512Bf16 : LikeAvx512Vnni {
  static constexpr const char* kName = "plain16_bf16";
};

}  // namespace

extern const KernelTable kPortableTable;
extern const KernelTable kPlainTables[6] = {
    make_table<LikeNeon, Own::integer_kernels>(AllFormats{}, &kPortableTable),
    make_table<LikeI8mm, Own::integer_kernels>(AllFormats{}, &kPortableTable),
    make_table<LikeAvxVnni, Own::integer_kernels>(AllFormats{}, &kPortableTable),
    make_table<LikeAvx512>(AllFormats{}),
    make_table<LikeAvx512Vnni, Own::integer_kernels>(AllFormats{}, &kPortableTable),
    make_table<LikeAvx512Bf16, Own::bf16_kernels>(AllFormats{}, &kPortableTable)};

}  // namespace hostmoe::kernels
