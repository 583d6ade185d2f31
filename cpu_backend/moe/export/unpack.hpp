// Gets an expert's weights back from a layer. Both functions throw Error for an expert that the layer does not hold,
// and for weights in a private form.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe {

std::vector<std::byte> unpack_rows(const HeldProjection& held, const Residency::View& held_experts, int expert);

// The expert's rows, scales and bias, in memory of their own.
struct UnpackedProjection {
  UnpackedProjection(const HeldProjection& held, const Residency::View& held_experts, int expert);

  [[nodiscard]] Projection view() const { return {.format = format, .data = rows, .scales = scales, .bias = bias}; }

  std::vector<std::byte> rows;
  Format format;
  std::vector<float> scales;
  std::vector<float> bias;
};

}  // namespace hostmoe::moe
