// Makes projections of stored matrices. Their rows are gathered only when they are read.
#pragma once

#include <memory>
#include <vector>

#include "checkpoint/layer_storage.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace hostmoe::checkpoint {

// The rows first, first + step and so on of each matrix.
struct RowSelection {
  int count;
  int first = 0;
  int step = 1;

  // Gate's (0) or up's (1) share of a merged matrix.
  static RowSelection half(int which, int merged_rows, bool interleaved) {
    const int count = merged_rows / 2;
    return interleaved ? RowSelection{count, which, 2} : RowSelection{count, which * count};
  }
};

// There is a matrix for each expert, and they all agree.
Projection make_projection(std::vector<StoredMatrix> matrices, RowSelection selection,
                           const std::shared_ptr<LayerStorage>& storage);

}  // namespace hostmoe::checkpoint
