#include "cpu_backend/moe/store/matrix_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "cpu_backend/moe/store/convert_scales.hpp"
#include "cpu_backend/moe/store/plain_codes.hpp"
#include "hostmoe/error.hpp"
#include "kernels/formats/unpack_field.hpp"
#include "kernels/rounding.hpp"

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

// The memory starts a cache line.
std::byte* room_in(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes + kCacheLineBytes) buffer.resize(bytes + kCacheLineBytes);
  return buffer.data() + -reinterpret_cast<std::uintptr_t>(buffer.data()) % kCacheLineBytes;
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
  if (source != nullptr && source->plain_row(copy_.expert, 0)) return write_plain_rows(in_shard(band));

  const std::size_t panel_bytes = format_.panel_bytes(shape().columns);
  const int at_once = source != nullptr && source->is_transposed() ? sources::kLoadRows : kPanelRows;
  std::byte* scratch = room_in(buffers.panels, at_once / kPanelRows * panel_bytes);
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
      if (!copy_.codes.empty()) write_codes(panel, row, buffers);
      if (planes_ != nullptr) write_groups(panel, row, buffers);
    }
  }
}

void MatrixWriter::write_plain_rows(topology::RowRange rows) const {
  if (rows.count == 0) return;
  const auto plain = [&](int row) {
    if (const auto found = held_.kept_source->plain_row(copy_.expert, row)) return *found;
    throw Error(ErrorKind::other, "only some of a matrix's rows are plain");
  };
  const std::size_t row_size = code_bytes(columns_.count);
  const sources::PlainRow first = plain(rows.first);
  const sources::PlainRow last = plain(rows.end() - 1);
  // One long copy is half again as fast as a copy for each row.
  const auto at_once = [&](std::size_t span, std::size_t each) {
    return span == (rows.count - 1) * each ? rows.count : 1;
  };

  const int code_rows = at_once(last.codes - first.codes, row_size);
  for (int row = rows.first; row < rows.end() && !copy_.codes.empty(); row += code_rows) {
    std::copy_n(plain(row).codes + code_bytes(columns_.first), code_rows * row_size,
                &copy_.codes[(row - rows_.first) * row_size]);
  }
  if (planes_ == nullptr || copy_.scales.empty()) return;
  const std::size_t width = scale_bytes(planes_->scale_type);
  const int scale_rows = planes_->group_rows > 1 ? 1 : at_once(last.scales - first.scales, groups() * width);
  for (int row = rows.first; row < rows.end(); row += scale_rows) {
    if (row % planes_->group_rows != 0) continue;
    const std::size_t before = std::size_t{1} * (row - rows_.first) / planes_->group_rows * groups();
    convert_scales(table_, plain(row).scales + columns_.first / planes_->group_columns * width, planes_->scale_type,
                   scale_rows * groups(), &copy_.scales[before * scale_bytes(scale_type_)], scale_type_);
  }
}

// Rows are put together in L1, a stretch at a time. The caller's are often a power of two apart, and so few of them
// fit.
void MatrixWriter::write_codes(const std::byte* panel, int first_row, Buffers& buffers) const {
  constexpr std::size_t kStretchBytes = 512;  // Half and twice as many are as fast.
  const std::size_t block_bytes = code_bytes(format_.block_columns);
  const int at_once = static_cast<int>(divide_up(kStretchBytes, block_bytes));
  const std::size_t stride = round_up(at_once * block_bytes, kCacheLineBytes) | kCacheLineBytes;
  std::byte* staged = room_in(buffers.rows, kPanelRows * stride);
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  const std::size_t start = code_bytes(columns_.first);
  const std::size_t row_size = code_bytes(columns_.count);
  const int end = divide_up(columns_.end(), format_.block_columns);
  for (int block = columns_.first / format_.block_columns; block < end; block += at_once) {
    const int blocks = std::min(at_once, end - block);
    const std::byte* packed = panel + std::size_t{1} * block * format_.packed_block_bytes;
    if (planes_ != nullptr) {
      unpack_plain_codes(format_, *planes_, packed, blocks, staged, stride);
    } else {
      format_.unpack_blocks(packed, blocks, staged, stride);
    }
    const std::size_t from = std::max(start, block * block_bytes);
    const std::size_t bytes = std::min(start + row_size, (block + blocks) * block_bytes) - from;
    for (int row = wanted.first; row < wanted.end(); ++row) {
      std::copy_n(staged + (row - first_row) * stride + (from - block * block_bytes), bytes,
                  &copy_.codes[(row - rows_.first) * row_size + (from - start)]);
    }
  }
}

// A strip has one group's values for all of a panel's rows. Either several groups share a block, or one has whole
// blocks.
template <int Width>
void MatrixWriter::gather_strips(const std::byte* field, bool is_panel_wide, std::byte* strips) const {
  constexpr int kStripBytes = Width * kPanelRows;
  const int in_block = std::max(format_.block_columns / planes_->group_columns, 1);
  const std::size_t step =
      std::size_t{1} * std::max(planes_->group_columns / format_.block_columns, 1) * format_.packed_block_bytes;
  std::size_t at = format_.panel_bytes(columns_.first);
  for (const std::byte* end = strips + groups() * kStripBytes; strips < end; at += step) {
    for (int part = 0; part < in_block; ++part, strips += kStripBytes) {
      if (!is_panel_wide) std::memcpy(strips, field + at + part * kStripBytes, kStripBytes);
      for (int row = 0; is_panel_wide && row < kPanelRows; ++row) std::memcpy(strips + row * Width, field + at, Width);
    }
  }
}

void MatrixWriter::write_strips(const std::byte* strips, int width, int first_row, std::span<std::byte> out,
                                Buffers& buffers) const {
  const int row_size = groups() * width;
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  std::byte* first = &out[std::size_t{1} * (wanted.first - rows_.first) / planes_->group_rows * row_size];
  const int rows = planes_->group_rows > 1 ? 1 : wanted.count;
  std::byte* staged = rows == kPanelRows ? first : room_in(buffers.rows, std::size_t{1} * kPanelRows * row_size);
  if (width == 1) kernels::unpack_field<1>(strips, row_size, staged, row_size);
  if (width == 2) kernels::unpack_field<2>(strips, row_size, staged, row_size);
  if (width == 4) kernels::unpack_field<4>(strips, row_size, staged, row_size);
  if (staged != first) std::copy_n(staged + (wanted.first - first_row) * row_size, rows * row_size, first);
}

void MatrixWriter::write_groups(const std::byte* panel, int first_row, Buffers& buffers) const {
  const sources::Planes& planes = *planes_;
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  if (wanted.count == 0 || wanted.first % planes.group_rows != 0) return;
  const int count = groups() * kPanelRows;
  std::byte* strips = room_in(buffers.strips, sizeof(float) * count);
  if (!copy_.scales.empty()) {
    const std::byte* field = panel + planes.scale_at * kPanelRows;
    const int width = scale_bytes(planes.held_scale_type);
    if (width == 1) gather_strips<1>(field, false, strips);
    if (width == 2) gather_strips<2>(field, false, strips);
    if (width == 4) gather_strips<4>(field, format_.panel_wide_bytes() > 0, strips);
    std::byte* converted = room_in(buffers.converted, sizeof(float) * count);
    convert_scales(table_, strips, planes.held_scale_type, count, converted, scale_type_);
    write_strips(converted, scale_bytes(scale_type_), first_row, copy_.scales, buffers);
  }
  if (copy_.zero_points.empty() || !planes.zero_point_at) return;
  gather_strips<1>(panel + *planes.zero_point_at * kPanelRows, false, strips);
  std::transform(strips, strips + count, strips, [bits = planes.bits](std::byte held) {
    return bits < 8 ? held & ~(std::byte{0xFF} << bits) : held ^ std::byte{0x80};
  });
  write_strips(strips, 1, first_row, copy_.zero_points, buffers);
}

void MatrixWriter::write_product_scales(topology::RowRange band) const {
  const bool is_by_row = !held_.row_scales.empty();
  if (!is_by_row && band.first != rows_.first) return;
  const float* scales =
      is_by_row ? held_.at(held_.row_scales, copy_.expert, band.first) : &held_.expert_scales[copy_.expert];
  convert_scales(table_, reinterpret_cast<const std::byte*>(scales), ScaleType::f32, is_by_row ? band.count : 1,
                 &copy_.scales[(band.first - rows_.first) * scale_bytes(scale_type_)], scale_type_);
}

}  // namespace hostmoe::moe
