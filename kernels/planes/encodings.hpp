// GGUF keeps a weight's code and its scale together, in a block. Safetensors keep them in separate tensors, or planes:
// one has the codes, one has a scale for each group of weights, and a third may have the groups' zero points.
//
// The kernels read only blocks. So each kind of planes has a recipe, which names a block format that holds the same
// numbers without loss, and says where in the block each goes. The table of recipes is in encodings.cpp. Reading a
// checkpoint, packing and exporting all follow it.
#pragma once

#include <optional>
#include <string_view>

#include "kernels/planes/scales.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::kernels {

struct MatrixView;
struct RowSelection;

// What a code stands for. Codes lie in the order of their columns, from the lowest bits up.
enum class CodeType { other, e2m1, e4m3, integer };

// AWQ fills each 32-bit word with one column of so many rows, the even rows first.
inline constexpr int kAwqRows = 8;

// What a checkpoint says about one matrix's numbers.
struct Scheme {
  CodeType code_type = CodeType::other;
  int bits = 0;            // Each code has so many.
  bool is_signed = false;  // Otherwise an integer code counts from its zero point, or from the middle of its range.
  bool is_awq = false;
  bool has_zero_points = false;
  ScaleType scale_type = ScaleType::f32;

  // So many rows and columns share a scale.
  int group_rows = 1;
  int group_columns = 0;
};

// One row of the table.
struct Recipe {
  Format format = Format::f32;  // Users see this name.

  // These say which schemes it takes.
  CodeType code_type = CodeType::integer;
  int bits = 0;                   // A block has room for so many in each code.
  int fewest_bits = bits;         // Shorter codes keep their values.
  unsigned scale_types = 0;       // This has a bit for each ScaleType.
  int group_columns = 0;          // This is 0 if the checkpoint may choose any whole number of blocks.
  bool has_matrix_scale = false;  // A further tensor scales the whole matrix.
  bool holds_floats = false;      // The blocks have their scales as f32. Otherwise they have the checkpoint's type.

  // These offsets in one row's block come from the block format. Without room for a zero point, the recipe takes no
  // scheme that has them.
  int codes_at = 0;
  int scale_at = 0;
  int zero_point_at = -1;
};

// Whether writing a panel's scales has changed its codes too. If so, the codes had to be in the panel beforehand.
enum class Codes { untouched, changed };

// These write up to a panel of rows into packed blocks. The first is for the scales and the zero points.
using ScalesPacker = Codes (*)(const KernelTable& table, const MatrixView& matrix, RowSelection rows, std::byte* panel);
using CodesPacker = void (*)(const LooseCodes& codes, std::byte* out, Upcoming upcoming);

// For codes of 2, 3, 5, 6 or 7 bits that follow each other in words, across the words' ends. They keep their values,
// and are held as int3 has them, as nibbles or as bytes.
CodesPacker dense_codes_packer(int bits, int held_bits);

// For blocks of MXFP4 whose nibbles lie in the order of their columns. It packs the scales too.
void pack_ordered_mxfp4(const LooseCodes& blocks, std::byte* out, Upcoming upcoming);

// A scheme, with the way to hold it.
struct Encoding : Scheme {
  Recipe recipe{};
  const FormatInfo* blocks = nullptr;
  Recoding recoding = Recoding::none;
  ScalesPacker pack_scales = nullptr;  // This is null if the matrix is in blocks already.
  CodesPacker pack_codes = nullptr;    // This is null if KernelTable::pack_codes can do it.

  [[nodiscard]] bool has_planes() const { return pack_scales != nullptr; }
  [[nodiscard]] ScaleType held_scale_type() const { return recipe.holds_floats ? ScaleType::f32 : scale_type; }
};

// For a matrix that has no planes but its codes: it is in blocks, or has at most a scale for each row.
Encoding block_encoding(Format format);

// For GGUF's blocks of MXFP4, if their nibbles lie in the order of the columns.
Encoding ordered_mxfp4_encoding();

// Follows the first recipe that takes the scheme and whose blocks divide the groups and the rows. If none does both, it
// follows the last that takes the scheme, and the caller must refuse the sizes. Throws Error if no recipe takes it.
Encoding plane_encoding(const Scheme& scheme, int columns);

// Whether some recipe reads its codes from tensors of that safetensors type.
bool may_hold_codes(std::string_view tensor_type);

// Recognizes the formats that have scales of one byte and fix the size of their groups. It goes by the tensors' types,
// and by how many bytes of codes there are for each scale. With wider scales, integers come in the very same tensors,
// so only the config can tell what they are.
std::optional<Scheme> fixed_scheme(std::string_view tensor_type, ScaleType scale_type, std::size_t bytes_in_group);

}  // namespace hostmoe::kernels
