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

void copy_row(const PackedProjection& projection, int partition, int expert, int row, std::byte* out) {
  if (projection.source) {
    const std::byte* found = projection.source->read(expert, row, 1, out).data;
    if (found != out) std::copy_n(found, projection.source->row_size, out);
  } else {
    projection.format->unpack_row(projection.panel(partition, expert, row), row % kernels::kPanelRows,
                                  projection.source_columns, out);
  }
}

Projection unpack(const PackedProjection& projection, int expert, Storage& storage) {
  const std::optional<Format> format = projection.format->public_id();
  if (!format) {
    throw Error(fmt::format("the layer holds its weights in a private form ({}): take them from their source instead",
                            projection.format->name));
  }
  const std::size_t row_size = projection.format->row_bytes(projection.source_columns);
  storage.rows.resize(row_size * projection.source_rows);
  for (int partition = 0; const RowRange range : projection.rows) {
    for (int row = range.first; row < std::min(range.first + range.count, projection.source_rows); ++row) {
      copy_row(projection, partition, expert, row, &storage.rows[row * row_size]);
    }
    ++partition;
  }
  const auto copy_of = [&](const std::vector<float>& values) {
    const float* first = projection.at(values, expert, 0);
    return first != nullptr ? std::vector(first, first + projection.source_rows) : std::vector<float>();
  };
  storage.scales = projection.scales.empty() ? copy_of(projection.row_scales) : std::vector{projection.scales[expert]};
  storage.bias = copy_of(projection.bias);
  return {.format = *format, .data = storage.rows, .scales = storage.scales, .bias = storage.bias};
}

}  // namespace

Experts unpack(const PackedLayer& layer, int expert) {
  if (expert < 0 || expert >= layer.experts)
    throw Error(fmt::format("there is no expert {} among {}", expert, layer.experts));
  if (!layer.residency.holds(expert)) throw Error(fmt::format("expert {} was left out of the layer", expert));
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
