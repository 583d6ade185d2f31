// One expert's matrix as a checkpoint stores it, and the projections that are made of such matrices.
#pragma once

#include <memory>
#include <vector>

#include "checkpoint/layer_storage.hpp"
#include "kernels/planes/matrix_view.hpp"

namespace hostmoe::checkpoint {

using kernels::RowSelection;
using kernels::ScaleType;

// The view has all the rows of the tensors, which may be both gate's and up's.
struct StoredMatrix : kernels::MatrixView {
  std::vector<float> product_scales{};  // There are none, one, or one for each row.
  std::vector<float> bias{};

  // Whether both can be experts of one projection.
  [[nodiscard]] bool agrees_with(const StoredMatrix& other) const {
    return encoding.blocks == other.encoding.blocks && rows.count == other.rows.count && columns == other.columns &&
           product_scales.size() == other.product_scales.size() && bias.size() == other.bias.size();
  }
};

// Takes the same rows of each expert's matrix, without reading any weights. The matrices must all agree.
Projection make_projection(const std::vector<StoredMatrix>& matrices, RowSelection selection,
                           const std::shared_ptr<LayerStorage>& storage);

}  // namespace hostmoe::checkpoint
