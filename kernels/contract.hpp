// The contract between the forward loop and the kernels.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "hostmoe/weights.hpp"

namespace hostmoe::kernels {

// A panel is this many rows with their 32-bit words interleaved: a cache line holds one word of each row, so SIMD
// lanes are outputs and no sum ever crosses lanes.
inline constexpr int kPanelRows = 16;

// A slice is so many consecutive columns, which share an activation scale. It is the smallest block of the weight
// formats, so one quantized input serves them all, and a tile of this many rows can requantize its own outputs.
inline constexpr int kSliceColumns = 32;

// A tile's sums (36 KB at most) stay in L2, and decoding a weight is shared by enough tokens to cost a few percent.
inline constexpr int kMaxTileRows = 128;
inline constexpr int kMaxTileTokens = 64;

// Floats between two tokens' sums. The extra cache line keeps a panel's sums from sharing a few L1 sets.
inline constexpr int kSumsStride = kMaxTileRows + 16;

// How a kernel wants its activations. Counts are multiples of kSliceColumns. Kernels with the same codec can share
// them.
struct InputCodec {
  std::size_t slice_bytes;
  void (*encode)(const float* values, int count, void* out);
  void (*decode)(const void* encoded, int count, float* out);
};

// Decodes `columns` columns of one panel, from a block boundary, to out[column * stride + row].
using ExpandKernel = void (*)(const std::byte* blocks, int columns, float* out, int stride);

// How a kernel asks for the weights that come next, when it has few tokens. Two streams go into L2, and others into L1.
enum class Prefetch { one_stream = 1, two_streams = 2, eight_streams = 8 };

// Each way takes its own copy of the kernels, so tiers with fewer lanes have only two streams. Only the kernels that
// use dot products have a copy for one stream.
inline constexpr int kLanesForPrefetchChoice = 16;

// Memory that a packer prefetches while it works. It is never dereferenced.
struct Upcoming {
  const std::byte* first = nullptr;
  std::size_t bytes = 0;

  // It may lie outside any object, so it is computed as an integer.
  [[nodiscard]] const std::byte* end() const {
    return std::bit_cast<const std::byte*>(std::bit_cast<std::uintptr_t>(first) + bytes);
  }
};

// One panel's 4-bit codes in a source that keeps them in rows, apart from their scales.
struct LooseRows {
  const std::byte* first = nullptr;
  std::size_t stride = 0;
  Upcoming upcoming_scales{};
};

// What a kernel is asked to multiply: sums[t * kSumsStride + r] = the dot product of input t and row r.
struct Product {
  const std::byte* weights;  // the first panel; the others follow it
  std::size_t panel_bytes;
  int panels;
  int columns;                // a multiple of the format's packed block
  const void* const* inputs;  // for each token, `columns` encoded activations
  int tokens;                 // 1 to kMaxTileTokens
  float* sums;
  const std::byte* upcoming;      // the weights that this thread reads next, for prefetching; never dereferenced
  ExpandKernel expand = nullptr;  // decodes the weights, for a Multiplier that does not know their format
  Prefetch prefetch = Prefetch::two_streams;

  // The weights have just been packed, so the kernel prefetches only from `upcoming`: as much as it reads if it has
  // many tokens, and otherwise cached_prefetch_bytes of that.
  bool is_cached = false;

  LooseRows loose{};  // Only multiply_loose reads this.
};

// The packer requests the rest, so that memory is busy during both. It takes about three eighths of their time.
constexpr std::size_t cached_prefetch_bytes(std::size_t bytes) { return bytes * 5 / 8; }

using MultiplyKernel = void (*)(const Product& product);

// Turns a panel of a codebook format into one of its wide form, while it prefetches as much from `upcoming`.
using WidenKernel = void (*)(const std::byte* panel, int columns, std::byte* out, const std::byte* upcoming);

// Interleaves up to kPanelRows source rows.
using PackKernel = void (*)(const std::byte* source, std::size_t row_stride, int rows, int columns, std::byte* panel,
                            Upcoming upcoming);

// How a source's codes differ from a format's.
enum class Recoding {
  none,
  unsigned_bytes,  // They are 128 above their values.
  nibbles_by_8,    // Nibbles lie in order, and must share a byte with the one so many columns on.
  nibbles_by_16,

  // An element is a word with one column's nibbles of eight rows, the even rows first. They become nibbles_by_16's.
  awq,
};

// The codes of some rows, as a matrix of elements of 1, 2 or 4 bytes, and the field of a packed block that takes them.
struct LooseCodes {
  const std::byte* first;
  std::size_t row_stride;
  std::size_t element_stride;
  int element_bytes;
  int rows;  // If the matrix is transposed, these may fill several panels.
  int row_bytes;

  int block_bytes;  // of one row's codes in a block
  int field_width;  // bytes in one of the field's elements
  Recoding recoding;
  std::size_t packed_block_bytes;
  std::size_t panel_bytes;
};

// Runs only the instructions that a kernel multiplies with, and returns how many operations those were.
using PeakLoop = std::int64_t (*)(int rounds);

struct BuiltinKernel {
  MultiplyKernel multiply;
  const InputCodec* input;
  PeakLoop peak;

  // Gives the same bits for up to `row_tokens` tokens from weights that are not packed: each "panel" is kPanelRows
  // source rows of whole blocks, end to end. It may be null.
  MultiplyKernel multiply_rows = nullptr;
  int row_tokens = 0;

  // Does the same for one panel of which only the scales are packed. It may be null too.
  MultiplyKernel multiply_loose = nullptr;

  // Up to so many tokens, `multiply` decodes the weights in registers, and finishes each panel before the next.
  int direct_tokens = 0;
};

struct FormatKernels {
  BuiltinKernel precise;  // on floats
  BuiltinKernel usual;    // on rounded activations, where that is faster
  ExpandKernel expand;
  WidenKernel widen;  // codebook formats have this in place of the above
  PackKernel pack;
};

// What split_bytes adds to make its 16-bit integers unsigned.
inline constexpr int kSplitOffset = 32768;

// For oneDNN's bf16 and int8 primitives. Only tiers with bf16 and VNNI have these: without VNNI, its int8 sums
// saturate.
struct MatmulKernels {
  bool has_amx;

  const InputCodec* bf16_inputs;

  // From what an ExpandKernel gives with a stride of kPanelRows to a packed bf16 panel.
  void (*pair_columns)(const float* values, int columns, std::uint32_t* out);

  // Rounds to 16-bit integers under one scale, and gives their high and their low bytes. Returns false if an outlier
  // leaves most other values fewer than four bits.
  bool (*split_bytes)(const float* values, int count, float& scale, std::uint8_t* high, std::uint8_t* low);
};

// All that one instruction set offers.
struct KernelTable {
  const char* isa;
  int lanes;
  const FormatKernels* own_formats;
  const KernelTable* below;  // if not null, it has what own_formats lack

  // By FormatInfo::index.
  [[nodiscard]] FormatKernels format(int index) const {
    if (below == nullptr) return own_formats[index];
    FormatKernels kernels = below->format(index);
    if (own_formats[index].usual.multiply != nullptr) kernels.usual = own_formats[index].usual;
    if (own_formats[index].widen != nullptr) kernels.widen = own_formats[index].widen;
    if (own_formats[index].pack != nullptr) kernels.pack = own_formats[index].pack;
    return kernels;
  }

  // `out` is where the codes begin in the first packed block. Missing rows and the rest of a last block become zeros.
  void (*pack_codes)(const LooseCodes& codes, std::byte* out, Upcoming upcoming);

  // Counts are multiples of kPanelRows. The activation's limit is a real one, or infinite.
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

  MatmulKernels matmul{};
};

}  // namespace hostmoe::kernels
