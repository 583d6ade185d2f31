#include "cpu_backend/moe/products.hpp"

#include <array>

namespace hostmoe::moe {

using kernels::kTileStride;

void Products::multiply(const PackedProjection& projection, runtime::TileId tile, const RouteGroup& group,
                        RowRange rows, float* sums, const std::byte* upcoming) const {
  std::array<const void*, kernels::kMaxTileTokens> inputs;
  const auto point_inputs = [&](const kernels::InputCodec& codec) {
    const bool is_down = &projection == &layer_.down;
    const ActivationRows from =
        is_down ? workspace_.intermediates(layer_, group.count) : workspace_.inputs(layer_, codec);
    for (int i = 0, route = group.first; i < group.count; ++i, ++route) {
      inputs[i] = from.row(is_down ? route : workspace_.plan().route(route).token);
    }
  };
  point_inputs(projection.input(group.count));
  kernels::OneDnnTile* onednn = projection.goes_to_onednn(group.count) ? workspace_.onednn(projection.onednn) : nullptr;
  if (onednn != nullptr && !onednn->take_inputs(std::span(inputs).first(group.count), tile.thread)) {
    onednn = nullptr;
    point_inputs(*projection.tile.input);
  }
  const int height = projection.is_ready() ? rows.count : kernels::kPanelRows;
  for (int done = 0; done < rows.count; done += height) {
    const auto address = [&](int row) { return projection.address(tile.partition, group.expert, rows.first + row); };
    const std::byte* next = done + height < rows.count ? address(done + height)
                            : upcoming != nullptr      ? upcoming
                                                       : address(done);
    kernels::Tile product{.weights = address(done),
                          .panel_bytes = projection.panel_bytes,
                          .panels = height / kernels::kPanelRows,
                          .columns = projection.columns,
                          .inputs = inputs.data(),
                          .tokens = group.count,
                          .sums = sums + done,
                          .upcoming = next};
    if (!projection.is_ready()) {
      product.weights = projection.ready_panel(tile.partition, group.expert, rows.first + done,
                                               workspace_.panel_scratch(tile.thread), next);
      product.panel_bytes = projection.format->wide().panel_bytes(projection.columns);
      if (projection.widen != nullptr) product.upcoming = product.weights;  // widening has prefetched the next
    }
    if (onednn != nullptr) {
      onednn->multiply(product, projection.expand, tile.thread);
    } else {
      projection.tile.multiply(product);
    }
  }
  finish(projection, group, rows, sums);
}

// A router weight on the input passes through the product, so tokens need no copy of their input for each expert.
void Products::finish(const PackedProjection& projection, const RouteGroup& group, RowRange rows, float* sums) const {
  const bool weighted = layer_.router_weight_on_input && &projection != &layer_.down;
  const float* row_scales = projection.at(projection.row_scales, group.expert, rows.first);
  const float* bias = projection.at(projection.bias, group.expert, rows.first);
  if (!weighted && projection.scales.empty() && row_scales == nullptr && bias == nullptr) return;
  const float scale = projection.scales.empty() ? 1.0F : projection.scales[group.expert];
  for (int i = 0; i < group.count; ++i) {
    const float weight = weighted ? workspace_.plan().route(group.first + i).weight : 1.0F;
    kernels_.scale_and_shift(sums + i * kTileStride, scale * weight, row_scales, bias, rows.count);
  }
}

}  // namespace hostmoe::moe
