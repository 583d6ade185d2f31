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
    const StoredMatrix& matrix = matrices_[expert];
    if (matrix.codes.column_stride != static_cast<std::size_t>(matrix.element_bytes)) {
      for (int row = 0; row < count; row += kPatchRows) {
        read_transposed(matrix, first_row + row, std::min(kPatchRows, count - row), buffer + row * row_size);
      }
    } else if (matrix.encoding.assemble != nullptr) {
      for (int row = first_row; row < first_row + count; ++row) {
        matrix.encoding.assemble(matrix, stored_row(row), 0, columns, address(expert, row),
                                 buffer + (row - first_row) * row_size);
      }
    } else {
      return {address(expert, first_row), matrix.codes.row_stride * selection_.step};
    }
    return {buffer, row_size};
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return matrices_[expert].codes.at(stored_row(row), 0);
  }

  void release(int expert) const override {
    const StoredMatrix& matrix = matrices_[expert];
    for (const Plane* plane : {&matrix.codes, &matrix.scales, &matrix.zero_points}) storage_->release(plane->bytes);
  }

 private:
  [[nodiscard]] int stored_row(int row) const { return selection_.first + row * selection_.step; }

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
