// Gets an expert's weights back from a layer, in the blocks of their format.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe {

// One matrix, in memory of its own.
struct UnpackedMatrix {
  Format format;
  std::vector<std::byte> rows;
  std::vector<float> scales;
  std::vector<float> bias;

  [[nodiscard]] Projection view() const { return {.format = format, .data = rows, .scales = scales, .bias = bias}; }
};

// Returns a matrix for each projection. Throws Error for an expert that the layer does not hold, and for weights in a
// private form.
std::vector<UnpackedMatrix> unpack_expert(const LayerWeights& weights, int expert);

}  // namespace hostmoe::moe
