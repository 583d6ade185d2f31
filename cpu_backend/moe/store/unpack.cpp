#include "cpu_backend/moe/store/unpack.hpp"

#include <fmt/format.h>

#include "hostmoe/error.hpp"

namespace hostmoe::moe {

std::vector<std::byte> unpack_rows(const Store& store, const Residency::View& held_experts, int expert) {
  held_experts.require(expert);
  const StoredShape& shape = store.shape;
  if (!shape.format->public_id()) {
    throw Error(ErrorKind::unsupported,
                fmt::format("the layer holds its weights in a private form ({}): take them from their source instead",
                            shape.format->name));
  }
  const std::size_t row_size = shape.format->row_bytes(shape.columns);
  std::vector<std::byte> rows(row_size * shape.rows);
  std::vector<std::byte> scratch(shape.panel_bytes());
  const std::byte* panel = nullptr;
  for (int row = 0; row < shape.rows; ++row) {
    const std::byte* upcoming = scratch.data();
    if (row % kernels::kPanelRows == 0)
      panel = store.read({shape.partition_of(row), expert, row}, 1, scratch.data(), upcoming);
    shape.format->unpack_row(panel, row % kernels::kPanelRows, shape.columns, &rows[row * row_size]);
  }
  return rows;
}

UnpackedProjection::UnpackedProjection(const HeldProjection& held, const Residency::View& held_experts, int expert)
    : rows(unpack_rows(*held.store, held_experts, expert)), format(*held.store->shape.format->public_id()) {
  const auto copy_of = [&](const std::vector<float>& values) {
    const float* first = held.at(values, expert, 0);
    return first != nullptr ? std::vector(first, first + held.store->shape.rows) : std::vector<float>();
  };
  scales = held.expert_scales.empty() ? copy_of(held.row_scales) : std::vector{held.expert_scales[expert]};
  bias = copy_of(held.bias);
}

}  // namespace hostmoe::moe
