#include "cpu_backend/moe/unpack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "hostmoe/error.hpp"

namespace hostmoe::moe {
namespace {

struct Storage {
  std::vector<std::byte> rows;
  std::vector<float> scales;
  std::vector<float> bias;
};

Projection unpack(const PackedProjection& projection, int expert, Storage& storage) {
  storage.rows = unpack_rows(projection, expert);
  const auto copy_of = [&](const std::vector<float>& values) {
    const float* first = projection.at(values, expert, 0);
    return first != nullptr ? std::vector(first, first + projection.source_rows) : std::vector<float>();
  };
  storage.scales = projection.scales.empty() ? copy_of(projection.row_scales) : std::vector{projection.scales[expert]};
  storage.bias = copy_of(projection.bias);
  return {
      .format = *projection.format->public_id(), .data = storage.rows, .scales = storage.scales, .bias = storage.bias};
}

}  // namespace

std::vector<std::byte> unpack_rows(const PackedProjection& projection, int expert) {
  const Residency& residency = *projection.residency;
  if (expert < 0 || expert >= residency.experts())
    throw Error(fmt::format("there is no expert {} among {}", expert, residency.experts()));
  if (!residency.holds(expert)) throw Error(fmt::format("expert {} was left out of the layer", expert));
  if (!projection.format->public_id()) {
    throw Error(fmt::format("the layer holds its weights in a private form ({}): take them from their source instead",
                            projection.format->name));
  }
  const std::size_t row_size = projection.format->row_bytes(projection.source_columns);
  std::vector<std::byte> rows(row_size * projection.source_rows);
  for (int row = 0; row < projection.source_rows; ++row) projection.copy_row(expert, row, &rows[row * row_size]);
  return rows;
}

Experts unpack(const PackedLayer& layer, int expert) {
  const auto storage = std::make_shared<std::array<Storage, 3>>();
  Activation activation = layer.activation;
  if (activation.kind != ActivationKind::swiglu_oai && std::isinf(activation.limit)) activation.limit = 0;
  return {.count = 1,
          .hidden_size = layer.hidden_size,
          .intermediate_size = layer.intermediate_size,
          .gate = activation.gated() ? unpack(layer.gate, expert, (*storage)[0]) : Projection{},
          .up = unpack(layer.up, expert, (*storage)[1]),
          .down = unpack(layer.down, expert, (*storage)[2]),
          .activation = activation,
          .router_weight_on_input = layer.router_weight_on_input,
          .owner = storage};
}

}  // namespace hostmoe::moe
