#include "sources/row_source.hpp"

#include <algorithm>

namespace hostmoe::sources {
namespace {

class MemoryRows final : public RowSource {
 public:
  MemoryRows(const Projection& projection, int expert_count, int row_count, int column_count)
      : RowSource(projection.format, kernels::format_info(projection.format), expert_count, row_count, column_count),
        data_(projection.data.data()),
        expert_stride_(projection.expert_stride != 0 ? projection.expert_stride : row_size * rows) {}

  Rows read(int expert, int first_row, int /*count*/, std::byte* /*buffer*/) const override {
    return {address(expert, first_row), row_size};
  }

  [[nodiscard]] const std::byte* address(int expert, int row) const override {
    return data_ + expert * expert_stride_ + row * row_size;
  }

  [[nodiscard]] Extents extents(int expert) const override { return {std::span(address(expert, 0), row_size * rows)}; }

 private:
  const std::byte* data_;
  std::size_t expert_stride_;
};

}  // namespace

std::shared_ptr<const RowSource> rows_of(const Projection& projection, int experts, int rows, int columns) {
  return projection.source ? projection.source : std::make_shared<MemoryRows>(projection, experts, rows, columns);
}

}  // namespace hostmoe::sources

void hostmoe::detail::RowSource::read_strips(int expert, int first_row, int count, sources::StripBuffers buffers,
                                             const sources::StripVisitor& visit) const {
  for (int row = first_row; row < first_row + count; row += sources::kStripRows) {
    const int height = std::min(sources::kStripRows, first_row + count - row);
    visit(row, height, read(expert, row, height, buffers.strip));
  }
}
