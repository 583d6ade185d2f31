// The contract between the forward loop and the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hostmoe/weights.hpp"

namespace hostmoe::kernels {

// A panel is this many rows with their 32-bit words interleaved: a cache line holds one word of each row, so SIMD
// lanes are outputs and no sum ever crosses lanes.
inline constexpr int kPanelRows = 16;

// A slice is the run of columns that shares an activation scale. It is the smallest block of the weight formats, so
// one quantized input serves them all, and a tile of this many rows can requantize its own outputs.
inline constexpr int kSliceColumns = 32;

// A tile's sums (36 KB at most) stay in L2, and decoding a weight is shared by enough tokens to cost a few percent.
inline constexpr int kMaxTileRows = 128;
inline constexpr int kMaxTileTokens = 64;

// Floats between two tokens' sums. The extra cache line keeps a panel's sums from sharing a few L1 sets.
inline constexpr int kTileStride = kMaxTileRows + 16;

// One slice of activations, rounded to 8 bits. Scale and sum are floats because fp16 overflows on real models.
struct QuantizedSlice {
  std::int8_t codes[kSliceColumns];  // -127 to 127
  float scale;
  float sum;  // scale * the sum of the codes: multiplies a format's minimum

  // Sums of the codes at positions {0, 1} and {2, 3} modulo 4, which is how Simd::dot pairs them. They cancel a
  // format's zero point.
  std::int16_t pair_sums[2];
  std::int16_t half_pair_sums[2][2];  // the same for each 16 columns
};

// sums[t * kTileStride + r] = the dot product of input t and row r.
struct Tile {
  const std::byte* weights;  // the first panel; the others follow it
  std::size_t panel_bytes;
  int panels;
  int columns;                // a multiple of the format's packed block
  const void* const* inputs;  // for each token, `columns` floats or columns / kSliceColumns QuantizedSlices
  int tokens;                 // 1 to kMaxTileTokens
  float* sums;
  const std::byte* upcoming;  // the weights that this thread reads next, for prefetching; never dereferenced
};

using TileKernel = void (*)(const Tile& tile);

// Decodes `columns` columns of one panel, from a block boundary, to out[column * stride + row].
using ExpandKernel = void (*)(const std::byte* blocks, int columns, float* out, int stride);

// Turns a panel of a codebook format into one of its wide form, while it prefetches as much from `upcoming`.
using WidenKernel = void (*)(const std::byte* panel, int columns, std::byte* out, const std::byte* upcoming);

struct FormatKernels {
  TileKernel multiply_quantized;  // null for float formats
  TileKernel multiply_float;
  ExpandKernel expand;
  WidenKernel widen;  // codebook formats have this alone, and the others lack it
};

// All that one instruction set offers.
struct KernelTable {
  const char* isa;
  int lanes;
  const FormatKernels* formats;  // by FormatInfo::index

  // Counts are multiples of kSliceColumns, and of kPanelRows for the last two. The activation's limit is a real one, or
  // infinite.
  void (*quantize)(const float* values, int count, QuantizedSlice* out);
  void (*activate)(const Activation& activation, const float* gate, const float* up, int count, float* out);
  void (*scale_and_shift)(float* values, float scale, const float* row_scales, const float* bias,
                          int count);  // either array may be null
  void (*add_scaled)(const float* values, float weight, int count, float* sums);

  // From what an ExpandKernel gives with a stride of kPanelRows to packed blocks of q8_0 or q4_0.
  void (*round_weights)(const float* values, int columns, Format format, std::byte* blocks);

  // Conversions of any count. Narrowing rounds to nearest, ties to even.
  void (*from_f16)(const std::uint16_t* values, int count, float* out);
  void (*from_bf16)(const std::uint16_t* values, int count, float* out);
  void (*to_f16)(const float* values, int count, std::uint16_t* out);
  void (*to_bf16)(const float* values, int count, std::uint16_t* out);
};

}  // namespace hostmoe::kernels
