#include "cpu_backend/moe/export/unpack.hpp"
#include "base/errors.hpp"

namespace hostmoe::moe {

std::vector<std::byte> unpack_rows(const HeldProjection& held, const Residency::View& held_experts, int expert) {
  held_experts.require(expert);
  const StoredShape& shape = held.shape;
  if (!shape.format->public_id()) {
    throw unsupported("the layer holds its weights in a private form ({}): take them from their source instead",
                      shape.format->name);
  }
  if (!held.store) return held.source->read(expert);
  const std::size_t row_size = shape.format->row_bytes(shape.columns);
  std::vector<std::byte> rows(row_size * shape.rows);
  for (int row = 0; row < shape.rows; ++row) {
    const std::byte* panel = held.store->locate({shape.partition_of(row), expert, row});
    shape.format->unpack_row(panel, row % kernels::kPanelRows, shape.columns, &rows[row * row_size]);
  }
  return rows;
}

UnpackedProjection::UnpackedProjection(const HeldProjection& held, const Residency::View& held_experts, int expert)
    : rows(unpack_rows(held, held_experts, expert)), format(*held.shape.format->public_id()) {
  const auto copy_of = [&](const std::vector<float>& values) {
    const float* first = held.at(values, expert, 0);
    return first != nullptr ? std::vector(first, first + held.shape.rows) : std::vector<float>();
  };
  scales = held.expert_scales.empty() ? copy_of(held.row_scales) : std::vector{held.expert_scales[expert]};
  bias = copy_of(held.bias);
}

}  // namespace hostmoe::moe
