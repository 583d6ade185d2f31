// Traits in plain C++ over the compiler's vector types. They define what every other traits header must do.
#pragma once

#include <cstdint>

#include "kernels/compiler.hpp"
#include "kernels/scalar.hpp"
#include "kernels/simd/shape.hpp"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace hostmoe::kernels {

template <int Lanes>
struct PlainSimd {
  static constexpr int kLanes = Lanes;

  // x86-64 has 16 registers, and a panel takes four.
  static constexpr RegisterShape kIntegerShape = {
      .vectors = 16 / Lanes, .tokens = 2, .direct_tokens = 2, .direct_passes = 2};
  static constexpr RegisterShape kFloatShape = {
      .vectors = 16 / Lanes, .tokens = 2, .direct_tokens = 2, .direct_passes = 2};

  // Whether it has the members of plain_dots.hpp, which then replace kIntegerShape, dot, dot_signed and widen.
  static constexpr bool kWideSums = false;

  // How often activations repeat a word that load_splat reads.
  static constexpr int kSplatCopies = 1;

  // Whether avx2.hpp's gather_fields, which reads several indices for each lane from memory, replaces gather.
  static constexpr bool kGathersByLane = false;

  using F32 = Vector<float, 4 * Lanes>;
  using I32 = Vector<std::int32_t, 4 * Lanes>;
  using U32 = Vector<std::uint32_t, 4 * Lanes>;

  // Two 16-bit sums for each lane. They wrap, so only their final values need to fit.
  using Pairs = Vector<std::uint16_t, 4 * Lanes>;

  HOSTMOE_INLINE static U32 broadcast(const void* word) { return U32{} + load<std::uint32_t>(word); }

  HOSTMOE_INLINE static F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

  // A vector from which a product can take word `index` for all lanes. It may hold that word's whole group of four.
  HOSTMOE_INLINE static U32 load_operand(const void* words, int index) {
    return broadcast(static_cast<const std::uint32_t*>(words) + index);
  }

  // fma for the inner loop, where the sum must stay in its register.
  HOSTMOE_INLINE static void add_product(F32& sum, F32 weights, U32 operand, int /*index*/) {
    sum = fma(weights, bits_as<F32>(operand), sum);
  }

  // Adds the products of bytes 0 and 1 of each lane to its first sum, and those of bytes 2 and 3 to its second.
  // `codes` are unsigned and below 128; `inputs` are signed.
  HOSTMOE_INLINE static Pairs dot(Pairs sums, U32 codes, U32 inputs) {
    const auto pairs = bits_as<Pairs>(codes);
    return sums + (pairs & 0xFF) * even_bytes(inputs) + (pairs >> 8) * odd_bytes(inputs);
  }

  // Adds the four products of each lane's signed bytes. No input is -128, and the other traits take no negative one.
  HOSTMOE_INLINE static I32 dot_signed(I32 sums, U32 codes, U32 inputs) {
    return sums + widen(even_bytes(codes) * even_bytes(inputs) + odd_bytes(codes) * odd_bytes(inputs));
  }

  // The total of each lane's two sums, taken as signed.
  HOSTMOE_INLINE static I32 widen(Pairs sums) {
    return (bits_as<I32>(bits_as<U32>(sums) << 16) >> 16) + (bits_as<I32>(sums) >> 16);
  }

  // The same, times a signed multiplier that stands in both halves of the lane.
  HOSTMOE_INLINE static I32 widen(Pairs sums, Pairs multiplier) {
    return widen(sums) * (bits_as<I32>(multiplier) >> 16);
  }

  // Byte `index` of each lane, unsigned.
  HOSTMOE_INLINE static I32 lone_byte(U32 words, int index) { return bits_as<I32>(words >> 8 * index & 0xFF); }

  // The same in both of the lane's halves.
  HOSTMOE_INLINE static Pairs spread_byte(U32 words, int index) {
    const U32 byte = words >> 8 * index & 0xFF;
    return bits_as<Pairs>(byte | byte << 16);
  }

  // The same in all four of its bytes.
  HOSTMOE_INLINE static U32 repeat_byte(U32 words, int index) {
    const auto twice = bits_as<U32>(spread_byte(words, index));
    return twice | twice << 8;
  }

  // Replaces each byte, which is below 16, by its entry. SSE2 can put two bytes into a register, but one only through
  // memory, where the next load must wait for it.
  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    auto pairs = bits_as<Pairs>(indices);
    HOSTMOE_UNROLL
    for (int i = 0; i < 2 * kLanes; ++i) pairs[i] = table[pairs[i] & 0xFF] | table[pairs[i] >> 8] << 8;
    return bits_as<U32>(pairs);
  }

  // Four words from each of several places.
  HOSTMOE_INLINE static U32 load_quads(const std::byte* from, std::size_t stride) {
    std::byte quads[sizeof(U32)];
    for (int i = 0; i < kLanes / 4; ++i) __builtin_memcpy(quads + 16 * i, from + i * stride, 16);
    return load<U32>(quads);
  }

  HOSTMOE_INLINE static I32 load_u8(const void* from) {
    I32 values{};
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = static_cast<const std::uint8_t*>(from)[lane];
    return values;
  }

  HOSTMOE_INLINE static U32 load_u16(const void* from) {
    using U16 = Vector<std::uint16_t, 2 * Lanes>;
    return __builtin_convertvector(load<U16>(from), U32);
  }

  HOSTMOE_INLINE static F32 load_f16(const void* from) { return from_f16_bits(load_u16(from)); }

  // Two for each lane, over kE4m3Factor. Extending the sign puts it into the exponent too, where the mask clears it.
  // Telling the code for NaN from the number 480 would double the cost, so the sources refuse weights that have it.
  HOSTMOE_INLINE static Pairs small_e4m3_to_f16(const void* from) {
    using I8 = Vector<std::int8_t, 2 * Lanes>;
    return __builtin_convertvector(load<I8>(from), Pairs) << 7 & 0xBFFF;
  }

  template <const auto& Table>
  HOSTMOE_INLINE static U32 gather(U32 indices) {
    for (int lane = 0; lane < kLanes; ++lane) indices[lane] = Table[indices[lane]];
    return indices;
  }

  HOSTMOE_INLINE static void store_f16(std::uint16_t* to, F32 values) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = float_to_f16(values[lane]);
  }

  // Stores the low byte of each lane.
  HOSTMOE_INLINE static void store_i8(std::int8_t* to, I32 values) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<std::int8_t>(values[lane]);
  }

  HOSTMOE_INLINE static std::int32_t max_lane(I32 values) {
    std::int32_t largest = values[0];
    for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
    return largest;
  }

 protected:
  using I16 = Vector<std::int16_t, 4 * Lanes>;

  // Read as if it were normal, a subnormal x gives x / 2 + 2^-15. Undoing that makes exactly those numbers smaller. No
  // float on the way is subnormal, which would cost many CPUs a hundred cycles.
  HOSTMOE_INLINE static F32 from_f16_bits(U32 bits) {
    const U32 magnitude = bits & 0x7FFF;
    const auto if_normal = bits_as<F32>((magnitude << 13) + ((127 - 15) << 23));
    const F32 if_subnormal = if_normal + if_normal - 0x1p-14F;
    const auto finite = bits_as<U32>(if_subnormal < if_normal ? if_subnormal : if_normal);
    const U32 full_exponent = bits_as<U32>(bits_as<I32>(magnitude) >= 0x7C00) & 0x7F800000;
    return bits_as<F32>(finite | full_exponent | (bits ^ magnitude) << 16);
  }

  HOSTMOE_INLINE static Pairs odd_bytes(U32 bytes) { return bits_as<Pairs>(bits_as<I16>(bytes) >> 8); }
  HOSTMOE_INLINE static Pairs even_bytes(U32 bytes) { return odd_bytes(bytes << 8); }
};

struct PortableSimd : PlainSimd<4> {
  static constexpr const char* kName = "portable";

  // Without a byte multiply, the registers do not hold two tokens' sums while weights are decoded.
  static constexpr RegisterShape kIntegerShape = {.vectors = 4, .tokens = 2, .direct_tokens = 1, .direct_passes = 1};

#ifdef __aarch64__
  // Every such CPU has this instruction.
  HOSTMOE_INLINE static U32 look_up(const std::uint8_t (&table)[16], U32 indices) {
    return bits_as<U32>(vqtbl1q_u8(vld1q_u8(table), bits_as<uint8x16_t>(indices)));
  }
#endif
};

}  // namespace hostmoe::kernels
