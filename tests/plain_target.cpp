// The real tiles over plain C++ traits in the shapes of instruction sets that this machine may lack, so that sanitizers
// and guard pages see those paths on every machine.
#include "kernels/simd/portable.hpp"
#include "kernels/tiles/table.hpp"

namespace hostmoe::kernels {
namespace {

struct LikeNeon : PlainSimd<4, true, 0> {
  static constexpr const char* kName = "plain4_signed_dot";
};

struct LikeVnni : PlainSimd<8, true, 128> {
  static constexpr const char* kName = "plain8_unsigned_dot";
};

struct LikeAvx512 : PlainSimd<16> {
  static constexpr const char* kName = "plain16";
  static constexpr int kIntegerTokens = 8;
  static constexpr int kFloatTokens = 8;
};

}  // namespace

extern const KernelTable kPlainTables[3] = {make_table<LikeNeon>(AllFormats{}), make_table<LikeVnni>(AllFormats{}),
                                            make_table<LikeAvx512>(AllFormats{})};

}  // namespace hostmoe::kernels
