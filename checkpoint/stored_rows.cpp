#include "checkpoint/stored_rows.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "checkpoint/encodings.hpp"
#include "io/fault_guard.hpp"
#include "kernels/rounding.hpp"
#include "sources/nan_check.hpp"
#include "sources/row_source.hpp"

namespace hostmoe::checkpoint {
namespace {

using kernels::kPanelRows;

class StoredRows final : public sources::RowSource {
 public:
  StoredRows(std::vector<StoredMatrix> matrices, RowSelection selection, std::shared_ptr<const LayerStorage> storage)
      : RowSource(matrices[0].encoding.format, *matrices[0].encoding.blocks, static_cast<int>(matrices.size()),
                  selection.count, matrices[0].columns),
        matrices_(std::move(matrices)),
        selection_(selection),
        storage_(std::move(storage)) {}

  const std::byte* pack(const kernels::KernelTable& table, sources::RowRun run, std::byte* panels,
                        const std::byte* upcoming) const override {
    upcoming = pack_from(matrices_[run.expert], table, run, panels, upcoming);
    nan_check_.check(run, panels);
    return upcoming;
  }

  // Some rows of a transposed matrix are a short run of bytes in every column. Having the kernel copy those would take
  // longer than all the rest of the load, so they are read through the mapping.
  void load(const kernels::KernelTable& table, sources::RowRun run, std::byte* panels,
            sources::LoadBuffers& buffers) const override {
    const StoredMatrix& matrix = matrices_[run.expert];
    if (is_transposed(matrix)) {
      io::FaultGuard::arm();
      pack_from(matrix, table, run, panels, panels);
    } else {
      const int end = stored_row(run.first + run.count - 1) + 1;
      pack_from(copy_of_rows(matrix, stored_row(run.first), end, buffers), table, run, panels, panels);
    }
    nan_check_.check(run, panels);
  }

  [[nodiscard]] std::optional<kernels::LooseRows> pack_scales(const kernels::KernelTable& table, int expert,
                                                              int first_row, std::byte* panel) const override {
    const StoredMatrix& matrix = matrices_[expert];
    const bool has_loose_nibbles = matrix.encoding.write_scales != nullptr && matrix.encoding.bits == 4;
    if (!has_loose_nibbles || is_transposed(matrix) || !nan_check_.has_passed({expert, first_row, kPanelRows}))
      return {};
    const PanelRows panel_rows{stored_row(first_row), selection_.step, kPanelRows};
    if (matrix.encoding.write_scales(table, matrix, panel_rows, panel) == Codes::changed) return {};
    return kernels::LooseRows{address(expert, first_row), matrix.codes.row_stride * selection_.step,
                              scales_after(matrix, first_row)};
  }

  [[nodiscard]] bool is_checked(sources::RowRun run) const override { return nan_check_.has_passed(run); }

  [[nodiscard]] bool is_transposed() const override { return is_transposed(matrices_[0]); }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return matrices_[expert].codes.at(stored_row(row) / matrices_[expert].rows_in_element, 0);
  }

  [[nodiscard]] sources::Extents extents(int expert) const override {
    const StoredMatrix& matrix = matrices_[expert];
    return {matrix.codes.bytes, matrix.scales.bytes, matrix.zero_points.bytes};
  }

  [[nodiscard]] std::vector<sources::Planes> planes() const override {
    std::vector<sources::Planes> all;
    if (matrices_[0].encoding.write_scales == nullptr) return all;
    for (const StoredMatrix& matrix : matrices_) {
      int& group_rows = all.emplace_back(planes_of(matrix)).group_rows;
      group_rows =
          selection_.step == 1 ? std::gcd(group_rows, selection_.first) : divide_up(group_rows, selection_.step);
    }
    return all;
  }

  [[nodiscard]] bool owns_bytes() const override { return true; }

  [[nodiscard]] std::optional<sources::PlainRow> plain_row(int expert, int row) const override {
    const StoredMatrix& matrix = matrices_[expert];
    if (is_transposed(matrix) || !matrix.zero_points.bytes.empty()) return {};
    if (matrix.encoding.write_scales == nullptr)
      return matrix.encoding.pack_codes == nullptr ? std::optional(sources::PlainRow{address(expert, row)})
                                                   : std::nullopt;
    if (std::cmp_not_equal(matrix.scales.column_stride, scale_bytes(planes_of(matrix).scale_type))) return {};
    return sources::PlainRow{address(expert, row), matrix.scales.at(stored_row(row) / matrix.block_rows, 0)};
  }

  [[nodiscard]] std::optional<int> layer() const override { return storage_->layer(); }

  void check_unchanged() const override { storage_->check_unchanged(); }

  [[nodiscard]] std::vector<sources::SourceFile> files(int expert) const override {
    std::vector<sources::SourceFile> found;
    for (const std::span<const std::byte> extent : extents(expert)) {
      if (const io::InputFile* file = extent.empty() ? nullptr : storage_->file_of(extent))
        found.push_back({file, [file] { file->check_unchanged(); }, io::FaultGuard::arm});
    }
    return found;
  }

  void release(int expert) const override {
    for (const std::span<const std::byte> extent : extents(expert)) storage_->release(extent);
  }

 private:
  [[nodiscard]] int stored_row(int row) const { return selection_.first + row * selection_.step; }

  static bool is_transposed(const StoredMatrix& matrix) {
    return matrix.rows_in_element > 1 || matrix.codes.column_stride != static_cast<std::size_t>(matrix.element_bytes);
  }

  const std::byte* pack_from(const StoredMatrix& matrix, const kernels::KernelTable& table, sources::RowRun run,
                             std::byte* panels, const std::byte* upcoming) const {
    const Encoding& encoding = matrix.encoding;
    const std::byte* first = matrix.codes.at(stored_row(run.first) / matrix.rows_in_element, 0);
    const std::size_t stride = matrix.codes.row_stride * selection_.step;
    const bool transposed = is_transposed(matrix);
    if (encoding.write_scales == nullptr && encoding.pack_codes == nullptr && !transposed) {
      return sources::pack_rows(*this, table, {first, stride, run.count}, panels, upcoming);
    }

    kernels::LooseCodes codes{.first = first,
                              .row_stride = stride,
                              .element_stride = matrix.codes.column_stride,
                              .element_bytes = matrix.element_bytes,
                              .rows = 0,
                              .row_bytes = columns * encoding.bits / 8,
                              .block_bytes = format.block_columns * encoding.bits / 8,
                              .field_width = format.code_width,
                              .recoding = encoding.recoding,
                              .packed_block_bytes = static_cast<std::size_t>(format.packed_block_bytes),
                              .panel_bytes = panel_bytes};
    const kernels::Upcoming last = sources::share_of_packer(upcoming, kPanelRows * stride, panel_bytes);
    const CodesPacker pack_codes = encoding.pack_codes != nullptr ? encoding.pack_codes : table.pack_codes;
    for (int done = 0; done < run.count; done += codes.rows) {
      codes.first = first + done * stride;
      codes.rows = transposed ? run.count : std::min(kPanelRows, run.count - done);
      std::byte* out = panels + done / kPanelRows * panel_bytes;
      request_scales(matrix, run.first + done, codes.rows);
      const bool is_last = done + codes.rows == run.count;
      pack_codes(codes, out + encoding.codes_at * kPanelRows,
                 is_last ? last : kernels::Upcoming{codes.first + kPanelRows * stride, last.bytes});
      for (int row = 0; encoding.write_scales != nullptr && row < codes.rows; row += kPanelRows, out += panel_bytes) {
        encoding.write_scales(
            table, matrix,
            {stored_row(run.first + done + row), selection_.step, std::min(kPanelRows, codes.rows - row)}, out);
      }
    }
    return transposed ? panels : last.end();  // A kernel's prefetching cannot follow a transposed matrix.
  }

  // The scales of the panel after this one, which the thread most likely reads next, if they are a run of bytes.
  [[nodiscard]] kernels::Upcoming scales_after(const StoredMatrix& matrix, int first_row) const {
    const int next = first_row + kPanelRows;
    if (next >= rows || matrix.scales.row_stride < matrix.scales.column_stride) return {};
    return {matrix.scales.at(stored_row(next) / matrix.block_rows, 0),
            kPanelRows * selection_.step * matrix.scales.row_stride};
  }

  // They arrive while the codes are packed.
  void request_scales(const StoredMatrix& matrix, int first_row, int count) const {
    const Plane& scales = matrix.scales;
    if (scales.bytes.empty()) return;
    const int first = stored_row(first_row) / matrix.block_rows;
    const int last = stored_row(first_row + count - 1) / matrix.block_rows;
    const int groups = matrix.groups();
    const int groups_in_run = scales.row_stride > scales.column_stride ? groups : 1;
    for (int group = 0; group < groups; group += groups_in_run) {
      const std::byte* start = scales.at(first, group);
      const std::size_t bytes = scales.at(last, group + groups_in_run - 1) - start;
      for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) __builtin_prefetch(start + at);
      __builtin_prefetch(start + bytes);
    }
  }

  // The result has only the rows from `first` to before `end`.
  StoredMatrix copy_of_rows(StoredMatrix matrix, int first, int end, sources::LoadBuffers& copies) const {
    constexpr int kWordBits = 32;
    const int bits = matrix.encoding.bits;
    copy_rows(matrix.codes, first, end, copies[0]);
    copy_rows(matrix.scales, first / matrix.block_rows, (end - 1) / matrix.block_rows + 1, copies[1]);
    copy_rows(matrix.zero_points, first * bits / kWordBits, divide_up(end * bits, kWordBits), copies[2]);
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

  std::vector<StoredMatrix> matrices_;
  RowSelection selection_;
  std::shared_ptr<const LayerStorage> storage_;
  sources::NanCheck nan_check_{*this, matrices_[0].encoding.write_scales != nullptr};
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
