#include "checkpoint/stored_matrix.hpp"

#include <utility>

#include "sources/source.hpp"

namespace hostmoe::checkpoint {
namespace {

// Joins the experts' values for the selected rows. A scale for the whole matrix stays a single one.
std::vector<float> selected_values(const std::vector<StoredMatrix>& matrices, std::vector<float> StoredMatrix::*member,
                                   RowSelection selection) {
  std::vector<float> values;
  for (const StoredMatrix& matrix : matrices) {
    const std::vector<float>& own = matrix.*member;
    const bool is_by_row = std::ssize(own) == matrix.rows.count;
    if (!is_by_row) values.insert(values.end(), own.begin(), own.end());
    for (int row = 0; is_by_row && row < selection.count; ++row) values.push_back(own[selection[row]]);
  }
  return values;
}

}  // namespace

Projection make_projection(const std::vector<StoredMatrix>& matrices, RowSelection selection,
                           const std::shared_ptr<LayerStorage>& storage) {
  const auto extent_of = [&](const kernels::Plane& plane) {
    return sources::Extent{plane.bytes, plane.bytes.empty() ? nullptr : storage->mapping_of(plane.bytes)};
  };
  std::vector<sources::SourceMatrix> selected;
  selected.reserve(matrices.size());
  for (const kernels::MatrixView& view : matrices) {
    const int expert = static_cast<int>(selected.size());
    selected.push_back({view, {extent_of(view.codes), extent_of(view.scales), extent_of(view.zero_points)}, expert});
    selected.back().view.rows = selection;
  }
  return {.format = matrices[0].encoding.recipe.format,
          .scales = storage->keep(selected_values(matrices, &StoredMatrix::product_scales, selection)),
          .bias = storage->keep(selected_values(matrices, &StoredMatrix::bias, selection)),
          .source = {std::make_shared<sources::Source>(
              std::move(selected), sources::SourceCheckpoint{storage, storage->layer(), storage->model_size()})}};
}

}  // namespace hostmoe::checkpoint
