// Copies the scales and zero points of a panel's rows from their planes into packed blocks, where a recipe puts them.
// A layer in place does this in every call, so each recipe gets code of its own.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/formats/int4.hpp"
#include "kernels/formats/nvfp4.hpp"
#include "kernels/planes/matrix_view.hpp"
#include "kernels/shuffle.hpp"

namespace hostmoe::kernels {

// Calls `visit` with the number of each group of columns, and with that group's scales for a whole panel, side by side.
// Each scale has `Width` bytes, and rows beyond the selection get zeros. This must be inlined: otherwise, what `visit`
// captures is read from memory again after each store of bytes.
template <int Width>
HOSTMOE_INLINE void for_each_group(const MatrixView& matrix, RowSelection rows, auto visit) {
  constexpr int kSide = 16 / Width;
  const std::byte* first = matrix.scales.at(rows.first, 0);
  const std::size_t row_stride = matrix.scales.row_stride * rows.step;
  const std::size_t group_stride = matrix.scales.column_stride;
  const int groups = matrix.groups();
  std::byte turned[kSide][Width * kPanelRows];
  if (rows.count == kPanelRows && row_stride == Width) {
    for (int group = 0; group < groups; ++group) visit(group, first + group * group_stride);
  } else if (rows.count == kPanelRows && group_stride == Width && groups >= kSide) {
    for (int group = 0; group < groups;) {
      const int start = std::min(group, groups - kSide);  // The last square may overlap the one before.
      for (int row = 0; row < kPanelRows; row += kSide) {
        transpose_square<Width>(first + row * row_stride + start * Width, row_stride, &turned[0][row * Width],
                                sizeof(turned[0]));
      }
      for (; group < start + kSide; ++group) visit(group, turned[group - start]);
    }
  } else {
    std::ranges::fill(turned[0], std::byte{});
    for (int group = 0; group < groups; ++group) {
      for (int row = 0; row < rows.count; ++row)
        std::memcpy(&turned[0][row * Width], first + row * row_stride + group * group_stride, Width);
      visit(group, turned[0]);
    }
  }
}

// In place of a number of bits, this stands for any but 4 and 8.
inline constexpr int kOtherBits = 0;

// Returns a byte for each row of the panel. Zero points of 8 bits are made signed, as their codes are.
template <int Bits>
HOSTMOE_INLINE Bytes16 zero_points_of(const MatrixView& matrix, RowSelection rows, int group) {
  constexpr int kRowsInWord = 32 / Bits;
  constexpr std::uint8_t kFlipped = Bits == 8 ? 0x80 : 0;
  if (!matrix.encoding.has_zero_points) return Bytes16{} + std::uint8_t{(1 << (Bits - 1)) ^ kFlipped};
  const auto word_of = [&](int row) {
    return load<std::uint32_t>(matrix.zero_points.at(row / kRowsInWord, group)) + matrix.zero_point_addend;
  };
  const bool is_awq = matrix.encoding.is_awq;
  if (Bits == 4 && (is_awq || (rows.count == kPanelRows && rows.step == 1 && rows.first % kRowsInWord == 0))) {
    const std::uint32_t second = rows.count > kRowsInWord ? word_of(rows.first + kRowsInWord) : 0;
    const auto both = bits_as<Bytes16>(Vector<std::uint32_t, 16>{word_of(rows.first), second});
    const Bytes16 nibbles = zip<1, 0>(both & 15, both >> 4);
    return is_awq ? in_awq_row_order(nibbles) : nibbles;
  }
  Bytes16 zero_points{};
  for (int i = 0, row = rows.first; i < rows.count; ++i, row += rows.step)
    zero_points[i] = (word_of(row) >> row % kRowsInWord * Bits & ((1 << Bits) - 1)) ^ kFlipped;
  return zero_points;
}

template <>
inline Bytes16 zero_points_of<kOtherBits>(const MatrixView& matrix, RowSelection rows, int group) {
  const int bits = matrix.encoding.bits;
  if (!matrix.encoding.has_zero_points) return Bytes16{} + static_cast<std::uint8_t>(1 << (bits - 1));
  const bool fill_words = bits == 2;
  const auto word = [&](int index) -> std::uint64_t {
    return load<std::uint32_t>(matrix.zero_points.at(index, group)) + (fill_words ? matrix.zero_point_addend : 0);
  };
  Bytes16 zero_points{};
  for (int i = 0, bit = rows.first * bits; i < rows.count; ++i, bit += rows.step * bits) {
    const std::uint64_t words = word(bit / 32) | (bit % 32 + bits > 32 ? word(bit / 32 + 1) << 32 : 0);
    zero_points[i] = ((words >> bit % 32) + (fill_words ? 0 : matrix.zero_point_addend & 1)) & ((1 << bits) - 1);
  }
  return zero_points;
}

// Writes one field of the packed blocks that hold a group. `GroupColumns` is as in Recipe.
template <class F, int GroupColumns>
class GroupBlocks {
 public:
  GroupBlocks(const MatrixView& matrix, std::byte* panel)
      : panel_(panel),
        blocks_(matrix.columns / F::kBlockColumns),
        blocks_in_group_(matrix.encoding.group_columns / F::kBlockColumns) {}

  // `offset` is that of the field in one row's block. If a block has several groups, their fields follow each other.
  template <std::size_t Bytes>
  HOSTMOE_INLINE void fill(int group, int offset, const void* bytes) const {
    if constexpr (GroupColumns != 0 && GroupColumns <= F::kBlockColumns) {
      constexpr std::size_t kGroups = F::kBlockColumns / GroupColumns;
      std::memcpy(panel_ + group / kGroups * kPackedBlockBytes<F> + offset * kPanelRows + group % kGroups * Bytes,
                  bytes, Bytes);
    } else {
      for (int block = group * blocks_in_group_; block < std::min((group + 1) * blocks_in_group_, blocks_); ++block)
        std::memcpy(panel_ + std::size_t{kPackedBlockBytes<F>} * block + offset * kPanelRows, bytes, Bytes);
    }
  }

 private:
  std::byte* panel_;
  int blocks_;
  int blocks_in_group_;
};

// `Width` is the size of a scale in the checkpoint.
template <class F, Recipe Rule, int Width>
void pack_groups(const KernelTable& table, const MatrixView& matrix, RowSelection rows, std::byte* panel) {
  constexpr int kBits = Rule.bits == 4 || Rule.bits == 8 ? Rule.bits : kOtherBits;
  const ScaleType type = matrix.encoding.scale_type;
  const bool has_fewer_bits = Rule.fewest_bits < Rule.bits && matrix.encoding.bits < Rule.bits;
  const bool marks_bf16 = std::is_base_of_v<TypedScale, F> && type == ScaleType::bf16;
  const Bytes16 type_mark = marks_bf16 ? Bytes16{} + std::uint8_t{TypedScale::kScaleIsBf16} : Bytes16{};
  const GroupBlocks<F, Rule.group_columns> blocks(matrix, panel);
  for_each_group<Width>(matrix, rows, [&, blocks](int group, const std::byte* scales) {
    if constexpr (Rule.holds_floats && Width < 4) {
      std::array<float, kPanelRows> floats;
      for (int row = 0; Width == 1 && row < kPanelRows; ++row) floats[row] = read_scale(scales + row, type);
      if constexpr (Width == 2) {
        const auto widen = type == ScaleType::bf16 ? table.from_bf16 : table.from_f16;
        widen(load<std::array<std::uint16_t, kPanelRows>>(scales).data(), kPanelRows, floats.data());
      }
      blocks.template fill<sizeof(floats)>(group, Rule.scale_at, floats.data());
    } else {
      blocks.template fill<Width * kPanelRows>(group, Rule.scale_at, scales);
    }
    if constexpr (Rule.zero_point_at >= 0) {
      const Bytes16 zero_points = type_mark | (has_fewer_bits ? zero_points_of<kOtherBits>(matrix, rows, group)
                                                              : zero_points_of<kBits>(matrix, rows, group));
      blocks.template fill<kPanelRows>(group, Rule.zero_point_at, &zero_points);
    }
  });
}

constexpr bool takes_scales_of_width(const Recipe& recipe, int width) {
  for (int type = 0; recipe.scale_types >> type != 0; ++type) {
    if ((recipe.scale_types >> type & 1) != 0 && scale_bytes(static_cast<ScaleType>(type)) == width) return true;
  }
  return false;
}

// The ScalesPacker of a recipe that names none of its own.
template <class F, Recipe Rule>
Codes pack_scales_of(const KernelTable& table, const MatrixView& matrix, RowSelection rows, std::byte* panel) {
  const Encoding& encoding = matrix.encoding;
  if constexpr (kPanelWideBytes<F> != 0) {
    const GroupBlocks<F, Rule.group_columns> blocks(matrix, panel);
    for (int group = 0; group < matrix.groups(); ++group) {
      const float scale = read_scale(matrix.scales.at(rows.first / encoding.group_rows, group), encoding.scale_type);
      blocks.template fill<sizeof(scale)>(group, Rule.scale_at, &scale);
    }
  } else {
    const auto pack_if_of_width = [&]<int Width>() {
      if constexpr (takes_scales_of_width(Rule, Width)) {
        if (scale_bytes(encoding.scale_type) == Width) pack_groups<F, Rule, Width>(table, matrix, rows, panel);
      }
    };
    pack_if_of_width.template operator()<1>();
    pack_if_of_width.template operator()<2>();
    pack_if_of_width.template operator()<4>();
  }
  return Codes::untouched;
}

// The scales in an NVFP4 block have no sign, so a negative one flips the signs of its codes instead. Hardly any file
// has one.
inline Codes pack_nvfp4_scales(const KernelTable& /*table*/, const MatrixView& matrix, RowSelection rows,
                               std::byte* panel) {
  constexpr std::size_t kScales = Nvfp4Format::kCodesAt;
  const auto block_of = [panel](std::size_t group) { return panel + group / kScales * kPackedBlockBytes<Nvfp4Format>; };
  Bytes16 all{};
  for_each_group<1>(matrix, rows, [&all, block_of](std::size_t group, const std::byte* scales) {
    all |= load<Bytes16>(scales);
    store(block_of(group) + group % kScales * kPanelRows, load<Bytes16>(scales) & 0x7F);
  });
  if (bits_as<std::array<std::uint64_t, 2>>(all & 0x80) == std::array<std::uint64_t, 2>{}) return Codes::untouched;
  for_each_group<1>(matrix, rows, [&](std::size_t group, const std::byte* scales) {
    std::byte* codes = block_of(group) + (Nvfp4Format::kCodesAt + 8 * (group % kScales)) * kPanelRows;
    for (int word = 0; word < 2 * kPanelRows; ++word, codes += 4) {
      if (scales[word % kPanelRows] >= std::byte{0x80}) store(codes, load<std::uint32_t>(codes) ^ 0x88888888);
    }
  });
  return Codes::changed;
}

}  // namespace hostmoe::kernels
