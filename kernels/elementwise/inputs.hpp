// Encodes activations in the form that a kernel reads: floats, bf16, or bytes. Bytes come in slices of 32 columns, each
// with a scale and with the sums that depend only on the activations, so that no kernel computes those for every row.
#pragma once

#include <utility>

#include "kernels/elementwise/convert.hpp"
#include "kernels/formats/layout.hpp"

namespace hostmoe::kernels {

// A group is the part of a slice that has one multiplier in the weights: all of it, or a half.
// A chain is the additions into one integer. It covers a whole group, unless that would overflow 16 bits.
// Scale and sums are floats because fp16 overflows on real models.
template <class Simd>
struct alignas(4 * Simd::kSplatCopies) ByteSlice {
  std::int8_t codes[kSliceColumns];  // -127 to 127

  // Where each chain's integer sum starts: at minus the weights' zero point times the sum of the codes, which turns
  // unsigned codes into signed weights at no cost per step. With 16-bit sums it is a pair, as Simd::dot pairs bytes.
  // 32-bit sums start from kRoundingShift's bits as well, so that they end as a float and need no conversion.
  std::uint32_t starts[Simd::kWideSums ? 2 : 4][Simd::kSplatCopies];
  float unshift[Simd::kSplatCopies];  // -kRoundingShift * scale, exactly

  // The scale; then the scale times the sum of each group's codes, which multiplies a format's minimum.
  float factors[3];

  [[nodiscard]] HOSTMOE_INLINE const float& scale() const { return factors[0]; }
  [[nodiscard]] HOSTMOE_INLINE const float& sum(int group) const { return factors[1 + group]; }
};

template <class Simd>
HOSTMOE_INLINE void round_codes(const float* values, ByteSlice<Simd>& slice) {
  using I32 = typename Simd::I32;
  // Compared as integers, NaN is the largest magnitude. It becomes the scale, and so reaches the output.
  I32 magnitudes{};
  HOSTMOE_UNROLL
  for (int i = 0; i < kSliceColumns; i += Simd::kLanes) {
    const I32 magnitude = load<I32>(values + i) & 0x7FFFFFFF;
    magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
  }
  const auto largest = bits_as<float>(Simd::max_lane(magnitudes));
  constexpr float kSmallestInvertible = 0x1p-120F;
  const float inverse = largest >= kSmallestInvertible ? 127.0F / largest : 0.0F;
  constexpr std::uint32_t kRoomForShift = 3;  // kRoundingShift has two significant bits
  slice.factors[0] = bits_as<float>(bits_as<std::uint32_t>(largest * (1.0F / 127.0F)) & ~kRoomForShift);
  HOSTMOE_UNROLL
  for (int i = 0; i < kSliceColumns; i += Simd::kLanes) {
    Simd::store_i8(slice.codes + i, bits_as<I32>(load<typename Simd::F32>(values + i) * inverse + kRoundingShift));
  }
}

// Its first two elements are the sums that Simd::dot would give for this part of the slice, with weights of 1.
template <class Simd, int Parts>
HOSTMOE_INLINE auto sum_pairs(const ByteSlice<Simd>& slice, int part) {
  using I16 = Vector<std::int16_t, 16>;
  using U16 = Vector<std::uint16_t, 16>;
  I16 pairs{};
  HOSTMOE_UNROLL
  for (int half = part * 2 / Parts; half <= (part * 2 + 1) / Parts; ++half) {
    const auto bytes = load<I16>(slice.codes + 16 * half);
    pairs += (bytes >> 8) + (bits_as<I16>(bits_as<U16>(bytes) << 8) >> 8);
  }
  const I16 swapped = __builtin_shufflevector(pairs, pairs, 4, 5, 6, 7, 0, 1, 2, 3);
  pairs = Parts < 4 ? pairs + swapped : part % 2 == 0 ? pairs : swapped;
  return pairs + __builtin_shufflevector(pairs, pairs, 2, 3, 0, 1, 6, 7, 4, 5);
}

template <class Simd, int ZeroPoint, int Groups, int Chains>
HOSTMOE_INLINE void sum_codes(ByteSlice<Simd>& slice) {
  int group_sums[Groups] = {};
  HOSTMOE_UNROLL
  for (int chain = 0; chain < Chains; ++chain) {
    const auto pairs = sum_pairs<Simd, Chains>(slice, chain);
    const int sum = pairs[0] + pairs[1];
    const auto narrow_start = bits_as<Vector<std::uint16_t, 16>>(pairs) * static_cast<std::uint16_t>(-ZeroPoint);
    for (std::uint32_t& start : slice.starts[chain]) {
      start = Simd::kWideSums ? bits_as<std::int32_t>(kRoundingShift) - ZeroPoint * sum : load<int>(&narrow_start);
    }
    group_sums[chain * Groups / Chains] += sum;
  }
  for (int group = 0; group < Groups; ++group)
    slice.factors[1 + group] = slice.scale() * static_cast<float>(group_sums[group]);
  if constexpr (Simd::kWideSums) {
    for (float& unshift : slice.unshift) unshift = -kRoundingShift * slice.scale();
  }
}

template <int ColumnStride, std::size_t... Index>
HOSTMOE_INLINE void reorder_codes(std::int8_t* codes, std::index_sequence<Index...> /*indices*/) {
  using Half = Vector<std::int8_t, 16>;
  const auto first = load<Half>(codes);
  const auto second = load<Half>(codes + 16);
  store(codes, __builtin_shufflevector(first, second, column_at(Index, ColumnStride)...));
  store(codes + 16, __builtin_shufflevector(first, second, column_at(16 + Index, ColumnStride)...));
}

template <class Simd, int ZeroPoint, int Groups, int Chains, int ColumnStride>
void encode_bytes(const float* values, int count, void* out) {
  auto* slices = static_cast<ByteSlice<Simd>*>(out);
  // Two loops, so that the wide loads of the second do not wait for the narrow stores of the first.
  for (int i = 0; i < count / kSliceColumns; ++i) round_codes(values + i * kSliceColumns, slices[i]);
  for (int i = 0; i < count / kSliceColumns; ++i) {
    if constexpr (ColumnStride > 1)
      reorder_codes<ColumnStride>(slices[i].codes, std::make_index_sequence<kSliceColumns / 2>());
    sum_codes<Simd, ZeroPoint, Groups, Chains>(slices[i]);
  }
}

template <class Simd, int ColumnStride>
void decode_bytes(const void* encoded, int count, float* __restrict out) {
  const auto* slice = static_cast<const ByteSlice<Simd>*>(encoded);
  for (int first = 0; first < count; first += kSliceColumns, ++slice) {
    for (int i = 0; i < kSliceColumns; ++i)
      out[first + (ColumnStride == 1 ? i : column_at(i, ColumnStride))] =
          slice->scale() * static_cast<float>(slice->codes[i]);
  }
}

template <class Simd, int ZeroPoint, int Groups, int Chains, int ColumnStride>
constexpr InputCodec kByteInputs = {sizeof(ByteSlice<Simd>),
                                    encode_bytes<Simd, ZeroPoint, Groups, Chains, ColumnStride>,
                                    decode_bytes<Simd, ColumnStride>};

// The same for weights that are signed bytes, on CPUs whose byte multiply wants one unsigned operand. A negative input
// gives its sign to the weight. Inverting the weight's bits does that but for 1, since -w is ~w + 1, and the sum starts
// from what is then missing. An XOR runs on more of a core's ports than a negation, and also serves a weight of -128.
struct SplitSlice {
  std::int8_t magnitudes[kSliceColumns];
  std::int8_t signs[kSliceColumns];  // All bits are set where the input is negative.
  std::int32_t start;                // This is the sum of the negative inputs' magnitudes.
  float factors[3];                  // They are as in a ByteSlice.

  [[nodiscard]] HOSTMOE_INLINE const float& scale() const { return factors[0]; }
  [[nodiscard]] HOSTMOE_INLINE const float& sum(int group) const { return factors[1 + group]; }
};

template <class Simd>
void encode_split(const float* values, int count, void* out) {
  using Half = Vector<std::int8_t, 16>;
  constexpr int kAtOnce = 4;
  ByteSlice<Simd> whole[kAtOnce];
  for (int i = 0, slices = count / kSliceColumns; i < slices; ++i) {
    if (i % kAtOnce == 0) {
      const int columns = (slices - i < kAtOnce ? slices - i : kAtOnce) * kSliceColumns;
      encode_bytes<Simd, 0, 1, 1, 1>(values + i * kSliceColumns, columns, whole);
    }
    ByteSlice<Simd>& from = whole[i % kAtOnce];
    SplitSlice& slice = static_cast<SplitSlice*>(out)[i];
    for (int at = 0; at < kSliceColumns; at += sizeof(Half)) {
      const auto codes = load<Half>(from.codes + at);
      const Half signs = codes < 0;
      const Half magnitudes = (codes ^ signs) - signs;
      store(slice.magnitudes + at, magnitudes);
      store(slice.signs + at, signs);
      store(from.codes + at, Half{magnitudes & signs});
    }
    const auto pairs = sum_pairs<Simd, 1>(from, 0);
    slice.start = pairs[0] + pairs[1];
    slice.factors[0] = from.scale();
    slice.factors[1] = from.sum(0);
  }
}

template <class Simd>
void decode_split(const void* encoded, int count, float* __restrict out) {
  const auto* slice = static_cast<const SplitSlice*>(encoded);
  for (int first = 0; first < count; first += kSliceColumns, ++slice) {
    for (int i = 0; i < kSliceColumns; ++i)
      out[first + i] = slice->scale() * static_cast<float>((slice->magnitudes[i] ^ slice->signs[i]) - slice->signs[i]);
  }
}

template <class Simd>
constexpr InputCodec kSplitInputs = {sizeof(SplitSlice), encode_split<Simd>, decode_split<Simd>};

template <class Simd>
constexpr InputCodec kBf16Inputs = {
    sizeof(std::uint16_t) * kSliceColumns,
    [](const float* values, int count, void* out) { to_bf16<Simd>(values, count, static_cast<std::uint16_t*>(out)); },
    [](const void* from, int count, float* out) {
      from_bf16<Simd>(static_cast<const std::uint16_t*>(from), count, out);
    }};

template <class Simd>
constexpr InputCodec kFloatInputs = {
    sizeof(float) * kSliceColumns,
    [](const float* values, int count, void* out) { __builtin_memcpy(out, values, sizeof(float) * count); },
    [](const void* from, int count, float* out) { __builtin_memcpy(out, from, sizeof(float) * count); }};

}  // namespace hostmoe::kernels
