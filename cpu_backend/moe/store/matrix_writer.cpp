#include "cpu_backend/moe/store/matrix_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "cpu_backend/moe/store/plain_codes.hpp"
#include "hostmoe/error.hpp"
#include "kernels/rounding.hpp"
#include "kernels/scalar.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;
using sources::ScaleType;

const HeldProjection& projection_for(const LayerWeights& weights, const MatrixCopy& copy) {
  weights.residency().check_id(copy.expert);
  const std::span<const HeldProjection> all = weights.projections();
  const auto from_last = static_cast<std::size_t>(MatrixKind::down) - static_cast<std::size_t>(copy.matrix);
  if (from_last >= all.size()) throw Error(ErrorKind::invalid_argument, "the layer's experts have no such matrix");
  return all[all.size() - 1 - from_last];
}

ScaleType scale_type_for(const MatrixCopy& copy, const sources::Planes* planes) {
  if (!copy.scale_type) return planes != nullptr ? planes->scale_type : ScaleType::f32;
  if (copy.scale_type == DType::f32) return ScaleType::f32;
  if (copy.scale_type == DType::bf16) return ScaleType::bf16;
  if (copy.scale_type == DType::f16) return ScaleType::f16;
  throw Error(ErrorKind::invalid_argument, "scale_type must be f32, bf16 or f16");
}

using PanelFloats = std::array<float, kPanelRows>;

PanelFloats read_scales(const kernels::KernelTable& table, const std::byte* held, ScaleType type) {
  using kernels::load;
  PanelFloats values;
  if (type == ScaleType::f32) return load<PanelFloats>(held);
  if (scale_bytes(type) == 2) {
    const auto halves = load<std::array<std::uint16_t, kPanelRows>>(held);
    (type == ScaleType::f16 ? table.from_f16 : table.from_bf16)(halves.data(), kPanelRows, values.data());
    return values;
  }
  const auto bytes = load<std::array<std::uint8_t, kPanelRows>>(held);
  if (type == ScaleType::e8m0) {
    std::ranges::transform(bytes, values.begin(), [](std::uint8_t each) { return kernels::e8m0_to_float(each); });
  } else {
    std::ranges::transform(bytes, values.begin(), [](std::uint8_t each) { return kernels::e4m3_to_float(each); });
  }
  return values;
}

template <int Width>
void scatter(const std::byte* values, int count, std::byte* out, std::size_t stride) {
  for (int i = 0; i < count; ++i) std::memcpy(out + i * stride, values + i * Width, Width);
}

}  // namespace

MatrixWriter::MatrixWriter(const kernels::KernelTable& table, const LayerWeights& weights, const MatrixCopy& copy)
    : table_(table),
      copy_(copy),
      held_(projection_for(weights, copy)),
      format_(held_.kept_source ? held_.kept_source->format : *shape().format),
      planes_(held_.planes.empty() ? nullptr : &held_.planes[copy.expert]),
      scale_type_(scale_type_for(copy, planes_)),
      rows_{0, shape().rows},
      columns_{0, shape().columns} {
  if (planes_ == nullptr && !format_.public_id()) {
    throw Error(ErrorKind::unsupported,
                "weights that were widened from the caller's arrays cannot be written back: copy those arrays instead");
  }
  if (held_.kept_source) held_.kept_source->check_unchanged();
  topology::RowRange& shared = copy.matrix == MatrixKind::down ? columns_ : rows_;
  if (copy.shard < 0 || copy.shard >= copy.shards || shared.count % copy.shards != 0) {
    throw Error(ErrorKind::invalid_argument, fmt::format("an intermediate size of {} has no shard {} of {} equal ones",
                                                         shared.count, copy.shard, copy.shards));
  }
  shared = {shared.count / copy.shards * copy.shard, shared.count / copy.shards};
  check_shard();
}

void MatrixWriter::check_shard() const {
  const auto require = [](topology::RowRange shard, int whole, int unit) {
    if (shard.count == whole || shard.count % unit == 0) return;
    throw Error(ErrorKind::invalid_argument,
                fmt::format("a shard of {} would split weights that are encoded {} together", shard.count, unit));
  };
  require(columns_, shape().columns, format_.row_multiple);
  if (planes_ == nullptr) return;
  if (planes_->group_columns < shape().columns) require(columns_, shape().columns, planes_->group_columns);
  require(rows_, shape().rows, planes_->group_rows);
}

std::size_t MatrixWriter::code_bytes(int columns) const {
  return planes_ != nullptr ? static_cast<std::size_t>(columns) * planes_->bits / 8 : format_.row_bytes(columns);
}

// A config may state any size of a group, so rounding up by an addition could overflow.
int MatrixWriter::groups() const { return (columns_.count - 1) / planes_->group_columns + 1; }

CopyBytes MatrixWriter::bytes() const {
  std::size_t scales = held_.expert_scales.empty() ? 0 : 1;
  if (!held_.row_scales.empty()) scales = rows_.count;
  if (planes_ != nullptr) scales = std::size_t{1} * ((rows_.count - 1) / planes_->group_rows + 1) * groups();
  return {.codes = rows_.count * code_bytes(columns_.count),
          .scales = scales * scale_bytes(scale_type_),
          .zero_points = planes_ != nullptr && planes_->zero_point_at ? scales : 0};
}

topology::RowRange MatrixWriter::in_shard(topology::RowRange band) const {
  const int first = std::max(band.first, rows_.first);
  return {first, std::max(std::min(band.end(), rows_.end()) - first, 0)};
}

void MatrixWriter::write(int partition, topology::RowRange band, Buffers& buffers) const {
  const sources::RowSource* source = held_.kept_source.get();
  if (planes_ == nullptr && !copy_.scales.empty()) write_product_scales(in_shard(band));
  if (const auto plain = source != nullptr ? source->plain_rows(copy_.expert) : std::nullopt) {
    const std::size_t row_size = code_bytes(columns_.count);
    const std::byte* first = plain->first + code_bytes(columns_.first);
    const topology::RowRange wanted = in_shard(band);
    const int at_once = plain->stride == row_size ? wanted.count : 1;
    for (int row = wanted.first; row < wanted.end() && !copy_.codes.empty(); row += at_once)
      std::copy_n(first + row * plain->stride, at_once * row_size, &copy_.codes[(row - rows_.first) * row_size]);
    return;
  }

  const std::size_t panel_bytes = format_.panel_bytes(shape().columns);
  const int at_once = source != nullptr && source->is_transposed() ? sources::kLoadRows : kPanelRows;
  buffers.panels.resize(std::max(buffers.panels.size(), at_once / kPanelRows * panel_bytes + kCacheLineBytes));
  std::byte* scratch =
      buffers.panels.data() + -reinterpret_cast<std::uintptr_t>(buffers.panels.data()) % kCacheLineBytes;
  for (int first = band.first; first < band.end(); first += at_once) {
    const int count = std::min(at_once, band.end() - first);
    const std::byte* upcoming =
        held_.store->address({partition, copy_.expert, std::min(first + count, band.end() - 1)});
    const std::byte* panel = scratch;
    if (source != nullptr) {
      source->pack(table_, {copy_.expert, first, count}, scratch, upcoming);
    } else {
      panel = held_.store->read({partition, copy_.expert, first}, 1, scratch, upcoming);
    }
    for (int row = first; row < first + count; row += kPanelRows, panel += panel_bytes) {
      if (!copy_.codes.empty()) write_codes(panel, row, buffers.rows);
      if (planes_ != nullptr) write_groups(panel, row);
    }
  }
}

// The rows are put together in the cache, so that the caller's memory is only written, and from front to back.
void MatrixWriter::write_codes(const std::byte* panel, int first_row, std::vector<std::byte>& staged) const {
  const int first_block = columns_.first / format_.block_columns;
  const int blocks = divide_up(columns_.end(), format_.block_columns) - first_block;
  const std::size_t block_bytes = code_bytes(format_.block_columns);
  // An odd number of lines keeps the rows in different sets of the cache.
  const std::size_t stride = round_up(blocks * block_bytes, kCacheLineBytes) | kCacheLineBytes;
  staged.resize(std::max(staged.size(), kPanelRows * stride));
  const std::byte* packed = panel + format_.panel_bytes(first_block * format_.block_columns);
  if (planes_ != nullptr) {
    unpack_plain_codes(format_, *planes_, packed, blocks, staged.data(), stride);
  } else {
    format_.unpack_blocks(packed, blocks, staged.data(), stride);
  }
  const std::size_t row_size = code_bytes(columns_.count);
  const std::byte* first = staged.data() + code_bytes(columns_.first % format_.block_columns);
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  for (int row = wanted.first; row < wanted.end(); ++row)
    std::copy_n(first + (row - first_row) * stride, row_size, &copy_.codes[(row - rows_.first) * row_size]);
}

void MatrixWriter::write_groups(const std::byte* panel, int first_row) const {
  const sources::Planes& planes = *planes_;
  topology::RowRange wanted = in_shard({first_row, kPanelRows});
  if (wanted.count == 0 || wanted.first % planes.group_rows != 0) return;
  if (planes.group_rows > 1) wanted.count = 1;
  const bool is_panel_wide = format_.panel_wide_bytes() > 0;
  const int width = scale_bytes(scale_type_);
  const auto scatter_scales = width == 1 ? scatter<1> : width == 2 ? scatter<2> : scatter<4>;
  const int lane = wanted.first - first_row;
  const std::size_t in_row = groups();
  const std::size_t first = (wanted.first - rows_.first) / planes.group_rows * in_row;

  // Either several groups share a block, or a group has whole blocks.
  const std::size_t in_block = std::max(format_.block_columns / planes.group_columns, 1);
  const std::size_t block_step =
      std::size_t{1} * std::max(planes.group_columns / format_.block_columns, 1) * format_.packed_block_bytes;
  const std::byte* block = panel + format_.panel_bytes(columns_.first / format_.block_columns * format_.block_columns);
  for (std::size_t group = 0, part = 0; group < in_row; ++group) {
    if (!copy_.scales.empty()) {
      const std::byte* scales = block + (planes.scale_at + part * scale_bytes(planes.held_scale_type)) * kPanelRows;
      std::array<std::byte, sizeof(PanelFloats)> converted;
      if (is_panel_wide || scale_type_ != planes.held_scale_type) {
        PanelFloats values;
        if (is_panel_wide) {
          values.fill(kernels::load<float>(scales));
        } else {
          values = read_scales(table_, scales, planes.held_scale_type);
        }
        write_scales(values.data(), kPanelRows, converted.data());
        scales = converted.data();
      }
      scatter_scales(scales + lane * width, wanted.count, &copy_.scales[(first + group) * width], in_row * width);
    }
    for (int i = 0; !copy_.zero_points.empty() && i < wanted.count; ++i) {
      const std::byte held = block[planes.zero_point_at.value_or(0) * kPanelRows + lane + i];
      copy_.zero_points[first + i * in_row + group] = planes.bits == 4 ? held & std::byte{15} : held ^ std::byte{0x80};
    }
    if (++part < in_block) continue;
    part = 0;
    block += block_step;
  }
}

void MatrixWriter::write_product_scales(topology::RowRange band) const {
  if (held_.row_scales.empty()) {
    if (band.first == rows_.first) write_scales(&held_.expert_scales[copy_.expert], 1, copy_.scales.data());
    return;
  }
  for (int row = band.first; row < band.end(); row += kPanelRows) {
    write_scales(held_.at(held_.row_scales, copy_.expert, row), std::min(kPanelRows, band.end() - row),
                 &copy_.scales[(row - rows_.first) * scale_bytes(scale_type_)]);
  }
}

// It takes up to a panel's worth. E8M0 is only ever asked of scales that had that type, so it needs no rounding.
void MatrixWriter::write_scales(const float* values, int count, std::byte* out) const {
  if (scale_type_ == ScaleType::f32) {
    std::memcpy(out, values, count * sizeof(float));
  } else if (scale_type_ == ScaleType::e8m0) {
    std::transform(values, values + count, out,
                   [](float value) { return static_cast<std::byte>(std::bit_cast<std::uint32_t>(value) >> 23); });
  } else {
    std::array<std::uint16_t, kPanelRows> halves;
    (scale_type_ == ScaleType::f16 ? table_.to_f16 : table_.to_bf16)(values, count, halves.data());
    std::memcpy(out, halves.data(), count * sizeof(halves[0]));
  }
}

}  // namespace hostmoe::moe
