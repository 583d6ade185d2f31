#include "cpu_backend/moe/forward_job.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "cpu_backend/moe/elements.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::moe {

using kernels::kTileStride;

ForwardJob::ForwardJob(Engine& engine, const PackedLayer& layer, const Batch& batch, SlotFilter filter,
                       const float* addend)
    : kernels_(engine.kernels()),
      partitions_(engine.partitions()),
      workspace_(engine.workspace()),
      layer_(layer),
      batch_(batch),
      filter_(filter),
      addend_(addend) {
  validate(batch);
}

bool ForwardJob::next_phase(runtime::Phase& phase) {
  if (step_ == Step::prepare) {
    step_ = Step::gate_up;
  } else if (step_ == Step::gate_up) {
    step_ = Step::down;
  } else if (next_chunk()) {
    step_ = Step::prepare;
  } else {
    return false;
  }
  for (std::size_t partition = 0; partition < partitions_.size(); ++partition) {
    phase.tiles[partition] = tile_count(static_cast<int>(partition));
  }
  return true;
}

void ForwardJob::run_tile(runtime::TileId tile) {
  if (step_ == Step::prepare) return prepare(tile);
  if (step_ == Step::gate_up) return gate_up(tile);
  down(tile);
}

// Chunks are even, since each reads all the weights that it routes to, however few tokens it has.
bool ForwardJob::next_chunk() {
  first_token_ += tokens_;
  const std::int64_t left = batch_.tokens - first_token_;
  if (left == 0) return false;
  const std::int64_t most = std::min(kMaxChunkTokens, kMaxChunkRoutes / batch_.top_k);
  tokens_ = static_cast<int>(divide_up(left, divide_up(left, most)));
  return true;
}

int ForwardJob::tile_count(int partition) const {
  if (step_ == Step::prepare) return partition == 0 ? 1 + divide_up(tokens_, tokens_per_prepare_tile()) : 0;
  if (step_ == Step::down) return down_tiling(partition).count();
  return gate_up_tiling(partition).count() * static_cast<int>(workspace_.plan().groups().size());
}

int ForwardJob::tokens_per_prepare_tile() const {
  constexpr int kValuesPerTile = 8192;  // a few microseconds: well above the cost of claiming a tile
  return divide_up(kValuesPerTile, layer_.hidden_size);
}

RowTiling ForwardJob::gate_up_tiling(int partition) const {
  const int groups = static_cast<int>(workspace_.plan().groups().size());
  return {layer_.up.rows[partition], kernels::kSliceColumns, groups, partitions_[partition].workers};
}

RowTiling ForwardJob::down_tiling(int partition) const {
  return {layer_.down.rows[partition], kernels::kPanelRows, 1, partitions_[partition].workers};
}

void ForwardJob::prepare(runtime::TileId tile) const {
  if (tile.index == 0)
    return workspace_.plan().build(kernels_, batch_, first_token_, tokens_, layer_.residency, filter_);
  const int share = tokens_per_prepare_tile();
  for (int token = (tile.index - 1) * share; token < std::min(tile.index * share, tokens_); ++token)
    encode_input(token);
}

void ForwardJob::encode_input(int token) const {
  constexpr int kPiece = 1024;
  alignas(64) std::array<float, kPiece> values;
  const int hidden = layer_.hidden_size;
  for (int column = 0; column < hidden; column += kPiece) {
    const int count = std::min(kPiece, hidden - column);
    const int padded = round_up(count, kernels::kSliceColumns);
    read_floats(kernels_, batch_.hidden_states, (first_token_ + token) * hidden + column, count, values.data());
    std::fill(values.begin() + count, values.begin() + padded, 0.0F);
    for (const kernels::InputCodec* codec : layer_.hidden_codecs) {
      workspace_.inputs(layer_, *codec).write(token, column, values.data(), padded);
    }
  }
}

void ForwardJob::multiply(const PackedProjection& projection, runtime::TileId tile, const RouteGroup& group,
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
      if (projection.widen != nullptr) product.upcoming = product.weights;
    }
    if (onednn != nullptr) {
      onednn->multiply(product, projection.expand, tile.thread);
    } else {
      projection.tile.multiply(product);
    }
  }
  finish_products(projection, group, rows, sums);
}

// A router weight on the input passes through the product, so tokens need no copy of their input for each expert.
void ForwardJob::finish_products(const PackedProjection& projection, const RouteGroup& group, RowRange rows,
                                 float* sums) const {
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

void ForwardJob::gate_up(runtime::TileId tile) const {
  const RoutingPlan& plan = workspace_.plan();
  const RowTiling tiling = gate_up_tiling(tile.partition);
  const RouteGroup& group = plan.groups()[tile.index / tiling.count()];
  const RowRange rows = tiling[tile.index % tiling.count()];
  TileScratch& scratch = workspace_.scratch(tile.thread);

  const std::byte* up_weights = layer_.up.address(tile.partition, group.expert, rows.first);
  if (layer_.activation.gated()) multiply(layer_.gate, tile, group, rows, scratch.sums.data(), up_weights);
  multiply(layer_.up, tile, group, rows, scratch.up_sums.data(), nullptr);

  const ActivationRows intermediates = workspace_.intermediates(layer_, group.count);
  for (int i = 0; i < group.count; ++i) {
    float* values = scratch.sums.data() + i * kTileStride;
    kernels_.activate(layer_.activation, values, scratch.up_sums.data() + i * kTileStride, rows.count, values);
    intermediates.write(group.first + i, rows.first, values, rows.count);
  }
}

void ForwardJob::down(runtime::TileId tile) const {
  const RoutingPlan& plan = workspace_.plan();
  const std::span<const RouteGroup> groups = plan.groups();
  const RowRange rows = down_tiling(tile.partition)[tile.index];
  TileScratch& scratch = workspace_.scratch(tile.thread);

  std::fill_n(scratch.outputs.data(), tokens_ * rows.count, 0.0F);
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const RouteGroup& group = groups[index];
    const std::byte* upcoming =
        index + 1 < groups.size() ? layer_.down.address(tile.partition, groups[index + 1].expert, rows.first) : nullptr;
    multiply(layer_.down, tile, group, rows, scratch.sums.data(), upcoming);
    for (int i = 0; i < group.count; ++i) {
      const Route& route = plan.route(group.first + i);
      const float weight = layer_.router_weight_on_input ? 1.0F : route.weight;
      kernels_.add_scaled(scratch.sums.data() + i * kTileStride, weight, rows.count,
                          scratch.outputs.data() + route.token * rows.count);
    }
  }

  const int real_rows = std::min(rows.count, layer_.hidden_size - rows.first);
  for (int token = 0; token < tokens_; ++token) {
    float* values = scratch.outputs.data() + token * rows.count;
    const std::int64_t first = (first_token_ + token) * layer_.hidden_size + rows.first;
    if (addend_ != nullptr) std::transform(values, values + real_rows, addend_ + first, values, std::plus<>());
    write_floats(kernels_, values, real_rows, batch_.output, first);
  }
}

}  // namespace hostmoe::moe
