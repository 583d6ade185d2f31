#include "cpu_backend/moe/export/matrix_writer.hpp"

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "base/rounding.hpp"
#include "kernels/planes/unpack.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;
using kernels::ScaleType;

const HeldProjection& projection_for(const LayerWeights& weights, const MatrixCopy& copy) {
  weights.residency().check_id(copy.expert);
  const std::span<const HeldProjection> all = weights.projections();
  const auto from_last = static_cast<std::size_t>(MatrixKind::down) - static_cast<std::size_t>(copy.matrix);
  if (from_last >= all.size()) throw invalid_argument("the layer's experts have no such matrix");
  return all[all.size() - 1 - from_last];
}

std::optional<kernels::Encoding> planes_of(const HeldProjection& held, int expert) {
  if (held.source && held.source->view(expert).encoding.has_planes())
    return held.source->view(expert).selected_encoding();
  if (held.source || held.store->encodings.empty()) return std::nullopt;
  return held.store->encodings[expert];
}

// Whether its codes and scales are rows in the very order in which they are to be written.
bool is_plain(const kernels::MatrixView& matrix) {
  if (!matrix.encoding.has_planes()) return matrix.has_rows_of_blocks();
  return !matrix.is_transposed() && !matrix.encoding.has_zero_points &&
         std::cmp_equal(matrix.scales.column_stride, scale_bytes(matrix.encoding.scale_type));
}

ScaleType scale_type_for(const MatrixCopy& copy, const std::optional<kernels::Encoding>& planes) {
  if (!copy.scale_type) return planes ? planes->scale_type : ScaleType::f32;
  if (copy.scale_type == DType::f32) return ScaleType::f32;
  if (copy.scale_type == DType::bf16) return ScaleType::bf16;
  if (copy.scale_type == DType::f16) return ScaleType::f16;
  throw invalid_argument("scale_type must be f32, bf16 or f16");
}

// Grows the buffer if need be, and returns so many bytes in it that start a cache line.
std::byte* room_in(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes + kCacheLineBytes) buffer.resize(bytes + kCacheLineBytes);
  return buffer.data() + -reinterpret_cast<std::uintptr_t>(buffer.data()) % kCacheLineBytes;
}

}  // namespace

MatrixWriter::MatrixWriter(const kernels::KernelTable& table, const LayerWeights& weights, const MatrixCopy& copy)
    : table_(table),
      copy_(copy),
      held_(projection_for(weights, copy)),
      format_(held_.narrow_format()),
      planes_(planes_of(held_, copy.expert)),
      scale_type_(scale_type_for(copy, planes_)),
      rows_{0, shape().rows},
      columns_{0, shape().columns} {
  topology::RowRange& shared = copy.matrix == MatrixKind::down ? columns_ : rows_;
  if (copy.shard < 0 || copy.shard >= copy.shards || shared.count % copy.shards != 0) {
    throw invalid_argument("an intermediate size of {} has no shard {} of {} equal ones", shared.count, copy.shard,
                           copy.shards);
  }
  shared = {shared.count / copy.shards * copy.shard, shared.count / copy.shards};
  check_shard();
}

void MatrixWriter::check_shard() const {
  const auto require = [](topology::RowRange shard, int whole, int unit) {
    if (shard.count == whole || shard.count % unit == 0) return;
    throw invalid_argument("a shard of {} would split weights that are encoded {} together", shard.count, unit);
  };
  require(columns_, shape().columns, format_.row_multiple);
  if (!planes_) return;
  if (planes_->group_columns < shape().columns) require(columns_, shape().columns, planes_->group_columns);
  require(rows_, shape().rows, planes_->group_rows);
}

std::size_t MatrixWriter::code_bytes(int columns) const {
  return planes_ ? static_cast<std::size_t>(columns) * planes_->bits / 8 : format_.row_bytes(columns);
}

// A config may state any size of a group, so rounding up by an addition could overflow.
int MatrixWriter::groups() const { return (columns_.count - 1) / planes_->group_columns + 1; }

CopyBytes MatrixWriter::bytes() const {
  std::size_t scales = held_.expert_scales.empty() ? 0 : 1;
  if (!held_.row_scales.empty()) scales = rows_.count;
  if (planes_) scales = std::size_t{1} * ((rows_.count - 1) / planes_->group_rows + 1) * groups();
  return {.codes = rows_.count * code_bytes(columns_.count),
          .scales = scales * scale_bytes(scale_type_),
          .zero_points = planes_ && planes_->has_zero_points ? scales : 0};
}

topology::RowRange MatrixWriter::in_shard(topology::RowRange band) const {
  const int first = std::max(band.first, rows_.first);
  return {first, std::max(std::min(band.end(), rows_.end()) - first, 0)};
}

void MatrixWriter::write(int partition, topology::RowRange band, Buffers& buffers) const {
  const sources::Source* source = held_.source.get();
  if (!planes_ && !copy_.scales.empty()) write_product_scales(in_shard(band));
  if (source != nullptr && is_plain(source->view(copy_.expert)))
    return copy_rows(source->view(copy_.expert), in_shard(band));

  const std::size_t panel_bytes = shape().panel_bytes();
  const int at_once = source != nullptr && source->view(0).is_transposed() ? sources::kLoadRows : kPanelRows;
  for (int first = band.first; first < band.end(); first += at_once) {
    const int count = std::min(at_once, band.end() - first);
    std::byte* panel = source != nullptr ? room_in(buffers.panels, at_once / kPanelRows * panel_bytes)
                                         : held_.store->locate({partition, copy_.expert, first});
    if (source != nullptr) {
      const std::byte* upcoming = source->view(copy_.expert).codes_of(std::min(first + count, band.end() - 1));
      source->pack(table_, {copy_.expert, first, count}, panel, upcoming);
    }
    for (int row = first; row < first + count; row += kPanelRows, panel += panel_bytes) {
      if (!copy_.codes.empty()) write_codes(panel, row, buffers);
      if (planes_) write_groups(panel, row, buffers);
    }
  }
}

// Where both sides' rows lie back to back, one long copy is half again as fast as a copy for each row.
void MatrixWriter::copy_rows(const kernels::MatrixView& matrix, topology::RowRange rows) const {
  const std::size_t row_size = code_bytes(columns_.count);
  const int code_rows = matrix.row_stride() == row_size ? rows.count : 1;
  for (int row = rows.first; row < rows.end() && !copy_.codes.empty(); row += code_rows) {
    std::copy_n(matrix.codes_of(row) + code_bytes(columns_.first), code_rows * row_size,
                &copy_.codes[(row - rows_.first) * row_size]);
  }
  if (!planes_ || copy_.scales.empty()) return;
  const std::size_t width = scale_bytes(planes_->scale_type);
  const bool are_back_to_back =
      matrix.encoding.group_rows == 1 && matrix.scales.row_stride * matrix.rows.step == groups() * width;
  const int scale_rows = are_back_to_back ? rows.count : 1;
  for (int row = rows.first; row < rows.end(); row += scale_rows) {
    if (row % planes_->group_rows != 0) continue;
    const std::size_t before = std::size_t{1} * (row - rows_.first) / planes_->group_rows * groups();
    convert_scales(table_, matrix.scales_of(row) + columns_.first / planes_->group_columns * width, planes_->scale_type,
                   scale_rows * groups(), &copy_.scales[before * scale_bytes(scale_type_)], scale_type_);
  }
}

// Rows are put together in a buffer, a stretch of columns at a time. The caller's own rows are often a power of two
// apart, and then only a few of them fit in L1 together.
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
    const std::byte* packed = panel + std::size_t{1} * block * shape().format->packed_block_bytes;
    if (&format_ != shape().format) {
      std::byte* narrowed = room_in(buffers.narrowed, std::size_t{1} * blocks * format_.packed_block_bytes);
      format_.narrow_blocks(packed, blocks, narrowed);
      packed = narrowed;
    }
    if (planes_) {
      unpack_codes(*planes_, packed, blocks, staged, stride);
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

// If a panel's rows share their scales, only the first row is written.
void MatrixWriter::write_gathered(const std::byte* gathered, int width, int first_row, std::span<std::byte> out,
                                  Buffers& buffers) const {
  const int row_size = groups() * width;
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  std::byte* first = &out[std::size_t{1} * (wanted.first - rows_.first) / planes_->group_rows * row_size];
  const int rows = planes_->group_rows > 1 ? 1 : wanted.count;
  std::byte* staged = rows == kPanelRows ? first : room_in(buffers.rows, std::size_t{1} * kPanelRows * row_size);
  kernels::transpose_groups(gathered, groups(), width, staged);
  if (staged != first) std::copy_n(staged + (wanted.first - first_row) * row_size, rows * row_size, first);
}

void MatrixWriter::write_groups(const std::byte* panel, int first_row, Buffers& buffers) const {
  const topology::RowRange wanted = in_shard({first_row, kPanelRows});
  if (wanted.count == 0 || wanted.first % planes_->group_rows != 0) return;
  const std::byte* packed = panel + format_.panel_bytes(columns_.first);
  const int count = groups() * kPanelRows;
  std::byte* gathered = room_in(buffers.gathered, sizeof(float) * count);
  if (!copy_.scales.empty()) {
    std::byte* converted = room_in(buffers.converted, sizeof(float) * count);
    gather_scales(*planes_, packed, groups(), gathered);
    convert_scales(table_, gathered, planes_->held_scale_type(), count, converted, scale_type_);
    write_gathered(converted, scale_bytes(scale_type_), first_row, copy_.scales, buffers);
  }
  if (copy_.zero_points.empty() || !planes_->has_zero_points) return;
  gather_zero_points(*planes_, packed, groups(), gathered);
  write_gathered(gathered, 1, first_row, copy_.zero_points, buffers);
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
