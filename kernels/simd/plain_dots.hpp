// The traits of CPUs with dot products, in plain C++. They define what those members must do, and let the tests take
// the kernels down those paths on any machine.
#pragma once

#include "kernels/simd/portable.hpp"

namespace hostmoe::kernels {

template <int Lanes, int SignedBias, int SplatCopies>
struct PlainDotSimd : PlainSimd<Lanes> {
  using Base = PlainSimd<Lanes>;
  using typename Base::F32;
  using typename Base::I32;
  using typename Base::Pairs;
  using typename Base::U32;

  static constexpr bool kWideSums = true;
  static constexpr int kSignedBias = SignedBias;  // 128 if the instruction wants unsigned codes
  static constexpr int kSplatCopies = SplatCopies;

  // Each call loads anew, into a register that the caller may overwrite.
  HOSTMOE_INLINE static U32 load_splat(const void* copies) {
    return SplatCopies == Lanes ? load<U32>(copies) : Base::broadcast(copies);
  }

  // Here both must round only once.
  HOSTMOE_INLINE static void accumulate(F32& sum, F32 a, F32 b) {
    using F64 = Vector<double, 8 * Lanes>;
    const auto wide = [](F32 values) { return __builtin_convertvector(values, F64); };
    sum = __builtin_convertvector(wide(a) * wide(b) + wide(sum), F32);
  }

  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, U32 operand, int /*index*/) {
    accumulate(sum, weights, bits_as<F32>(operand));
  }

  // Adds the products of each lane's bytes and the operand's four.
  HOSTMOE_INLINE static I32 dot_bytes(I32 sums, U32 codes, U32 four, int /*index*/) {
    if constexpr (kSignedBias == 0) return Base::dot_signed(sums, codes, four);
    const auto pairs = bits_as<Pairs>(codes);
    return sums + Base::widen((pairs & 0xFF) * Base::even_bytes(four)) +
           Base::widen((pairs >> 8) * Base::odd_bytes(four));
  }

  // With a kMatrixShape: both hold two rows of 8 signed bytes, and lane 2i + j gets input i times row j.
  HOSTMOE_INLINE static I32 multiply_matrices(I32 sums, U32 inputs, U32 codes) {
    sums = Base::dot_signed(sums, __builtin_shufflevector(codes, codes, 0, 2, 0, 2),
                            __builtin_shufflevector(inputs, inputs, 0, 0, 2, 2));
    return Base::dot_signed(sums, __builtin_shufflevector(codes, codes, 1, 3, 1, 3),
                            __builtin_shufflevector(inputs, inputs, 1, 1, 3, 3));
  }

  // For the bf16 kernels: adds the products of each lane's two values.
  HOSTMOE_INLINE static F32 dot_bf16(F32 sums, U32 weights, U32 inputs) {
    sums += bits_as<F32>(weights & 0xFFFF0000) * bits_as<F32>(inputs & 0xFFFF0000);
    return sums + bits_as<F32>(weights << 16) * bits_as<F32>(inputs << 16);
  }

  // The first or the last two of four columns of E4M3 values, over kE4m3Factor.
  HOSTMOE_INLINE static U32 load_small_e4m3_pair(const void* four_columns, int pair) {
    std::uint16_t halves[2 * Lanes];
    store(halves, Base::small_e4m3_to_f16(static_cast<const std::uint8_t*>(four_columns) + 2 * pair * Lanes));
    return bits_as<U32>(Base::load_f16(halves)) >> 16 | bits_as<U32>(Base::load_f16(halves + Lanes));
  }
};

}  // namespace hostmoe::kernels
