#include "checkpoint/stored_rows.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/shuffle.hpp"
#include "sources/row_source.hpp"

namespace hostmoe::checkpoint {
namespace {

// A transposed matrix goes through a patch of this size, which stays in L1. Its width is whole blocks of any encoding.
constexpr int kPatchRows = 64;
constexpr int kPatchBytes = 256;
constexpr int kPatchStride = kPatchBytes + 16;  // keeps the rows from sharing cache sets

// out[row][element] = from[element][row * step]
template <int Width>
void transpose(const std::byte* from, std::size_t from_stride, int step, int rows, int elements, std::byte* out) {
  constexpr int kSide = 16 / Width;
  const int square_rows = step == 1 ? rows / kSide * kSide : 0;
  for (int first = 0; first < elements; first += kSide) {
    const int count = std::min(kSide, elements - first);
    int row = 0;
    for (; count == kSide && row < square_rows; row += kSide) {
      kernels::transpose_square<Width>(from + first * from_stride + row * Width, from_stride,
                                       out + row * kPatchStride + first * Width, kPatchStride);
    }
    for (int element = first; element < first + count && row < rows; ++element) {
      const std::byte* line = from + element * from_stride;
      for (int rest = row; rest < rows; ++rest)
        std::memcpy(out + rest * kPatchStride + element * Width, line + rest * step * Width, Width);
    }
  }
}

class StoredRows final : public sources::RowSource {
 public:
  StoredRows(std::vector<StoredMatrix> matrices, RowSelection selection, std::shared_ptr<const LayerStorage> storage)
      : RowSource(matrices[0].encoding.format, *matrices[0].encoding.blocks, static_cast<int>(matrices.size()),
                  selection.count, matrices[0].columns),
        matrices_(std::move(matrices)),
        selection_(selection),
        storage_(std::move(storage)) {}

  sources::Rows read(int expert, int first_row, int count, std::byte* buffer) const override {
    return read_from(matrices_[expert], first_row, count, buffer);
  }

  // A strip of a transposed matrix is a short run of bytes in every column. A system call for each would take longer
  // than all the rest of the load, so those are read through the mapping.
  void read_strips(int expert, int first_row, int count, sources::StripBuffers buffers,
                   const sources::StripVisitor& visit) const override {
    const StoredMatrix& matrix = matrices_[expert];
    if (is_transposed(matrix)) {
      check_unchanged();
      return RowSource::read_strips(expert, first_row, count, buffers, visit);
    }
    for (int row = first_row; row < first_row + count; row += sources::kStripRows) {
      const int height = std::min(sources::kStripRows, first_row + count - row);
      const StoredMatrix copy = copy_of_rows(matrix, stored_row(row), stored_row(row + height - 1) + 1, buffers.copies);
      visit(row, height, read_from(copy, row, height, buffers.strip));
    }
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return matrices_[expert].codes.at(stored_row(row), 0);
  }

  [[nodiscard]] sources::Extents extents(int expert) const override {
    const StoredMatrix& matrix = matrices_[expert];
    return {matrix.codes.bytes, matrix.scales.bytes, matrix.zero_points.bytes};
  }

  void check_unchanged() const override { storage_->check_unchanged(); }

  void release(int expert) const override {
    for (const std::span<const std::byte> extent : extents(expert)) storage_->release(extent);
  }

 private:
  [[nodiscard]] int stored_row(int row) const { return selection_.first + row * selection_.step; }

  static bool is_transposed(const StoredMatrix& matrix) {
    return matrix.codes.column_stride != static_cast<std::size_t>(matrix.element_bytes);
  }

  sources::Rows read_from(const StoredMatrix& matrix, int first_row, int count, std::byte* buffer) const {
    if (is_transposed(matrix)) {
      for (int row = 0; row < count; row += kPatchRows) {
        read_transposed(matrix, first_row + row, std::min(kPatchRows, count - row), buffer + row * row_size);
      }
    } else if (matrix.encoding.assemble != nullptr) {
      for (int row = 0; row < count; ++row) {
        const int stored = stored_row(first_row + row);
        matrix.encoding.assemble(matrix, stored, 0, columns, matrix.codes.at(stored, 0), buffer + row * row_size);
      }
    } else {
      return {matrix.codes.at(stored_row(first_row), 0), matrix.codes.row_stride * selection_.step};
    }
    return {buffer, row_size};
  }

  // The result has only the rows from `first` to before `end`.
  StoredMatrix copy_of_rows(StoredMatrix matrix, int first, int end,
                            std::span<std::vector<std::byte>, 3> copies) const {
    constexpr int kRowsInZeroPointWord = 8;
    copy_rows(matrix.codes, first, end, copies[0]);
    copy_rows(matrix.scales, first / matrix.block_rows, (end - 1) / matrix.block_rows + 1, copies[1]);
    copy_rows(matrix.zero_points, first / kRowsInZeroPointWord, (end - 1) / kRowsInZeroPointWord + 1, copies[2]);
    return matrix;
  }

  void copy_rows(Plane& plane, std::size_t first, std::size_t end, std::vector<std::byte>& copy) const {
    if (plane.bytes.empty()) return;
    // Unless its rows are runs of bytes, it is a single row or column, or a small plane of scales, and is copied whole.
    if (plane.row_stride > plane.column_stride) {
      plane.bytes = plane.bytes.subspan(first * plane.row_stride, (end - first) * plane.row_stride);
      plane.first_row = first;
    }
    if (copy.size() < plane.bytes.size()) copy.resize(plane.bytes.size());
    storage_->copy(plane.bytes, copy.data());
    plane.bytes = std::span(copy).first(plane.bytes.size());
  }

  void read_transposed(const StoredMatrix& matrix, int first_row, int count, std::byte* out) const {
    const Encoding& encoding = matrix.encoding;
    const auto turn = matrix.element_bytes == 1   ? transpose<1>
                      : matrix.element_bytes == 2 ? transpose<2>
                                                  : transpose<4>;
    const int patch_columns = 8 * kPatchBytes / encoding.bits;
    const auto elements_in = [&](std::int64_t some_columns) {
      return static_cast<int>(some_columns * encoding.bits / 8 / matrix.element_bytes);
    };
    alignas(64) std::byte patch[kPatchRows * kPatchStride];
    for (int column = 0; column < columns; column += patch_columns) {
      const int width = std::min(patch_columns, columns - column);
      turn(matrix.codes.at(stored_row(first_row), elements_in(column)), matrix.codes.column_stride, selection_.step,
           count, elements_in(width), patch);
      std::byte* blocks = out + format.row_bytes(column);
      for (int row = 0; row < count; ++row, blocks += row_size) {
        if (encoding.assemble != nullptr) {
          encoding.assemble(matrix, stored_row(first_row + row), column, width, patch + row * kPatchStride, blocks);
        } else {
          std::memcpy(blocks, patch + row * kPatchStride, width * encoding.bits / 8);
        }
      }
    }
  }

  std::vector<StoredMatrix> matrices_;
  RowSelection selection_;
  std::shared_ptr<const LayerStorage> storage_;
};

// Takes the selected rows' values out of the matrices. A single scale stays single.
std::vector<float> take_values(std::vector<StoredMatrix>& matrices, std::vector<float> StoredMatrix::*member,
                               RowSelection selection) {
  std::vector<float> values;
  for (StoredMatrix& matrix : matrices) {
    const std::vector<float> own = std::move(matrix.*member);
    if (std::ssize(own) != matrix.rows) values.insert(values.end(), own.begin(), own.end());
    for (int row = 0; std::ssize(own) == matrix.rows && row < selection.count; ++row)
      values.push_back(own[selection.first + row * selection.step]);
  }
  return values;
}

}  // namespace

Projection make_projection(std::vector<StoredMatrix> matrices, RowSelection selection,
                           const std::shared_ptr<LayerStorage>& storage) {
  Projection projection{.format = matrices[0].encoding.format,
                        .scales = storage->keep(take_values(matrices, &StoredMatrix::product_scales, selection)),
                        .bias = storage->keep(take_values(matrices, &StoredMatrix::bias, selection))};
  projection.source = std::make_shared<StoredRows>(std::move(matrices), selection, storage);
  return projection;
}

}  // namespace hostmoe::checkpoint
