#include "cpu_backend/moe/export/unpack.hpp"

#include "base/errors.hpp"

namespace hostmoe::moe {

std::vector<UnpackedMatrix> unpack_expert(const LayerWeights& weights, int expert) {
  const Residency::View view(weights.residency());
  view.require(expert);
  std::vector<UnpackedMatrix> matrices;
  for (const HeldProjection& held : weights.projections()) {
    const auto copy_of = [&](const std::vector<float>& values) {
      const float* first = held.at(values, expert, 0);
      return first != nullptr ? std::vector(first, first + held.shape.rows) : std::vector<float>();
    };
    const std::optional<Format> format = held.narrow_format().public_id();
    if (!format) {
      throw unsupported("the layer holds its weights in a private form ({}): take them from their source instead",
                        held.shape.format->name);
    }
    matrices.push_back({*format, held.store ? held.store->unpack(expert) : held.source->read(expert),
                        held.expert_scales.empty() ? copy_of(held.row_scales) : std::vector{held.expert_scales[expert]},
                        copy_of(held.bias)});
  }
  weights.files().check(expert);
  return matrices;
}

}  // namespace hostmoe::moe
