#include "cpu_backend/moe/forward_job.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "cpu_backend/moe/elements.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::moe {

using kernels::kPanelRows;
using kernels::kSliceColumns;
using kernels::kTileStride;

constexpr int kSlicePanels = kSliceColumns / kPanelRows;

ForwardJob::ForwardJob(Engine& engine, const PackedLayer& layer, const Batch& batch, SlotFilter filter,
                       const float* addend)
    : kernels_(engine.kernels()),
      partitions_(engine.partitions()),
      workers_(engine.pool().thread_slots() - 1),
      workspace_(engine.workspace()),
      layer_(layer),
      products_(kernels_, workspace_, layer),
      batch_(batch),
      filter_(filter),
      addend_(addend) {
  validate(batch, !layer.is_product());
  if (layer.is_product()) batch_.router_weights = {};
}

bool ForwardJob::next_phase(runtime::Phase& phase) {
  RoutingPlan& plan = workspace_.plan();
  if (step_ == Step::count) {
    plan.form_groups();
    step_ = Step::prepare;
  } else if (step_ == Step::prepare) {
    step_ = Step::gate_up;
    cut_gate_up();
  } else if (step_ == Step::gate_up && !layer_.is_product()) {
    step_ = Step::down;
    cut_down();
  } else if (next_chunk()) {
    plan.begin(batch_, first_token_, tokens_, layer_.residency, filter_);
    step_ = plan.blocks() > 1 ? Step::count : Step::prepare;
  } else {
    return false;
  }
  for (std::size_t partition = 0; partition < partitions_.size(); ++partition) {
    phase.tiles[partition] = tile_count(static_cast<int>(partition));
  }
  return true;
}

void ForwardJob::run_tile(runtime::TileId tile) {
  if (step_ == Step::gate_up) return gate_up(tile);
  if (step_ == Step::down) return down(tile);
  const int index = tile.index * static_cast<int>(partitions_.size()) + tile.partition;
  step_ == Step::count ? workspace_.plan().count(kernels_, index) : prepare(index);
}

// Chunks are even, since each reads all the weights that it routes to, however few tokens it has.
bool ForwardJob::next_chunk() {
  first_token_ += tokens_;
  const std::int64_t left = batch_.tokens - first_token_;
  if (left == 0) return false;
  const std::int64_t most = std::min(most_chunk_tokens(layer_.is_product()), kMaxChunkRoutes / batch_.top_k);
  tokens_ = static_cast<int>(divide_up(left, divide_up(left, most)));
  return true;
}

// A part is one panel of gate or of up.
void ForwardJob::cut_gate_up() {
  const RoutingPlan& plan = workspace_.plan();
  const int parts = layer_.activation.gated() ? 2 * kSlicePanels : kSlicePanels;
  const int tiles = slices() * static_cast<int>(plan.groups().size());
  parts_ = workspace_.hand_over().begin(tiles, slices() * parts, plan.route_count()) ? parts : 1;
}

// A part is some of the groups.
void ForwardJob::cut_down() {
  const RoutingPlan& plan = workspace_.plan();
  const int panels = divide_up(layer_.hidden_size, kPanelRows);
  const int groups = static_cast<int>(plan.groups().size());
  const bool in_parts = groups > 1 && workspace_.hand_over().begin(panels, panels, plan.route_count());
  part_groups_ = in_parts ? std::max(groups / divide_up(kTilesPerWorker * workers_, panels), 1) : groups;
  parts_ = in_parts ? divide_up(groups, part_groups_) : 1;
}

int ForwardJob::slices() const { return divide_up(layer_.intermediate_size, kSliceColumns); }

int ForwardJob::tile_count(int partition) const {
  if (step_ == Step::gate_up || step_ == Step::down) return tiling(partition).count();
  const int encodings = step_ == Step::prepare ? divide_up(tokens_, tokens_per_prepare_tile()) : 0;
  return divide_up(workspace_.plan().blocks() + encodings - partition,
                   static_cast<int>(partitions_.size()));  // in turns
}

std::int64_t ForwardJob::tile_weights(runtime::TileId tile) const {
  if (step_ != Step::gate_up && step_ != Step::down) return 0;
  const auto [repeat, rows, part] = tiling(tile.partition)[tile.index];
  if (step_ == Step::down) return std::ssize(groups_of(part)) * rows.count * layer_.down.columns;
  return std::int64_t{layer_.activation.gated() ? 2 : 1} * rows.count * layer_.up.columns / parts_;
}

int ForwardJob::tokens_per_prepare_tile() const {
  constexpr int kValuesPerTile = 8192;  // a few microseconds: well above the cost of claiming a tile
  return divide_up(kValuesPerTile, layer_.hidden_size);
}

Tiling ForwardJob::tiling(int partition) const {
  const int workers = partitions_[partition].workers;
  if (step_ == Step::down) {
    RowRange rows = layer_.down.rows[partition];  // borrowed ones may end with a panel of nothing but padding
    rows.count = std::clamp(round_up(layer_.hidden_size, kPanelRows) - rows.first, 0, rows.count);
    return {rows, kPanelRows, 1, parts_, workers};
  }
  return {layer_.up.rows[partition], kSliceColumns, static_cast<int>(workspace_.plan().groups().size()), parts_,
          workers};
}

void ForwardJob::prepare(int tile) const {
  RoutingPlan& plan = workspace_.plan();
  if (tile >= plan.blocks()) {
    const int share = tokens_per_prepare_tile();
    const int first = (tile - plan.blocks()) * share;
    for (int token = first; token < std::min(first + share, tokens_); ++token) encode_input(token);
    return;
  }
  if (plan.blocks() == 1) {
    plan.count(kernels_, 0);
    plan.form_groups();
  }
  plan.place(tile);
  if (layer_.is_product()) clear_unused_products(tile);
}

void ForwardJob::clear_unused_products(int block) const {
  const std::size_t row_size = layer_.intermediate_size * element_bytes(batch_.output.type);
  std::byte* chunk = static_cast<std::byte*>(batch_.output.data) + first_token_ * batch_.top_k * row_size;
  workspace_.plan().for_unused_slots(block,
                                     [&](int slot) { std::fill_n(chunk + slot * row_size, row_size, std::byte{}); });
}

void ForwardJob::encode_input(int token) const {
  constexpr int kPiece = 1024;
  alignas(64) std::array<float, kPiece> values;
  const int hidden = layer_.hidden_size;
  for (int column = 0; column < hidden; column += kPiece) {
    const int count = std::min(kPiece, hidden - column);
    const int padded = round_up(count, kSliceColumns);
    read_floats(kernels_, batch_.hidden_states, (first_token_ + token) * hidden + column, count, values.data());
    std::fill(values.begin() + count, values.begin() + padded, 0.0F);
    for (const kernels::InputCodec* codec : layer_.hidden_codecs) {
      workspace_.inputs(layer_, *codec).write(token, column, values.data(), padded);
    }
  }
}

const PackedProjection& ForwardJob::first_projection(int part) const {
  return layer_.activation.gated() && part < kSlicePanels ? layer_.gate : layer_.up;
}

std::span<const RouteGroup> ForwardJob::groups_of(int part) const {
  const std::span<const RouteGroup> rest = workspace_.plan().groups().subspan(std::size_t{1} * part * part_groups_);
  return rest.first(std::min<std::size_t>(part_groups_, rest.size()));
}

// Where the tile that the thread expects next begins to read.
const std::byte* ForwardJob::upcoming(runtime::TileId tile) const {
  if (!tile.next) return nullptr;
  const auto [repeat, rows, part] = tiling(tile.partition)[*tile.next];
  if (step_ == Step::down) return layer_.down.address(tile.partition, groups_of(part).front().expert, rows.first);
  return first_projection(part).address(tile.partition, workspace_.plan().groups()[repeat].expert,
                                        rows.first + part % kSlicePanels * kPanelRows);
}

void ForwardJob::gate_up(runtime::TileId tile) const {
  const auto [repeat, rows, part] = tiling(tile.partition)[tile.index];
  const RouteGroup& group = workspace_.plan().groups()[repeat];
  TileScratch& scratch = workspace_.scratch(tile.thread);

  if (parts_ == 1) {
    const std::byte* up_weights = layer_.up.address(tile.partition, group.expert, rows.first);
    if (layer_.activation.gated()) products_.multiply(layer_.gate, tile, group, rows, scratch.sums.data(), up_weights);
    products_.multiply(layer_.up, tile, group, rows, scratch.up_sums.data(), upcoming(tile));
  } else {
    HandOver& hand_over = workspace_.hand_over();
    const int slice = rows.first / kSliceColumns;
    const RowRange panel{rows.first + part % kSlicePanels * kPanelRows, kPanelRows};
    products_.multiply(first_projection(part), tile, group, panel, scratch.sums.data(), upcoming(tile));
    hand_over.put(slice * parts_ + part, group, scratch.sums.data());
    if (!hand_over.arrive(repeat * slices() + slice, parts_)) return;
    for (int each = 0; each < parts_; ++each) {
      auto& sums = &first_projection(each) == &layer_.gate ? scratch.sums : scratch.up_sums;
      hand_over.take(slice * parts_ + each, group, sums.data() + each % kSlicePanels * kPanelRows);
    }
  }

  if (layer_.is_product()) return store_products(group, rows, scratch.up_sums.data());
  const ActivationRows intermediates = workspace_.intermediates(layer_, group.count);
  for (int i = 0; i < group.count; ++i) {
    float* values = scratch.sums.data() + i * kTileStride;
    kernels_.activate(layer_.activation, values, scratch.up_sums.data() + i * kTileStride, rows.count, values);
    intermediates.write(group.first + i, rows.first, values, rows.count);
  }
}

void ForwardJob::store_products(const RouteGroup& group, RowRange rows, const float* sums) const {
  const int outputs = layer_.intermediate_size;
  for (int i = 0; i < group.count; ++i) {
    const std::int64_t slot = first_token_ * batch_.top_k + workspace_.plan().route(group.first + i).slot;
    write_floats(kernels_, sums + i * kTileStride, std::min(rows.count, outputs - rows.first), batch_.output,
                 slot * outputs + rows.first);
  }
}

void ForwardJob::down(runtime::TileId tile) const {
  const auto [repeat, rows, part] = tiling(tile.partition)[tile.index];
  TileScratch& scratch = workspace_.scratch(tile.thread);
  float* sums = scratch.sums.data();
  HandOver& hand_over = workspace_.hand_over();
  const int panel = rows.first / kPanelRows;

  const std::span<const RouteGroup> own = groups_of(part);
  if (parts_ == 1) std::fill_n(scratch.outputs.data(), tokens_ * rows.count, 0.0F);
  for (const RouteGroup& group : own) {
    const std::byte* next =
        &group == &own.back() ? upcoming(tile) : layer_.down.address(tile.partition, (&group)[1].expert, rows.first);
    products_.multiply(layer_.down, tile, group, rows, sums, next);
    parts_ == 1 ? add_to_outputs(group, rows.count, scratch) : hand_over.put(panel, group, sums);
  }
  if (parts_ > 1) {
    if (!hand_over.arrive(panel, parts_)) return;
    std::fill_n(scratch.outputs.data(), tokens_ * rows.count, 0.0F);
    for (const RouteGroup& group : workspace_.plan().groups()) {
      hand_over.take(panel, group, sums);
      add_to_outputs(group, rows.count, scratch);
    }
  }
  write_outputs(rows, scratch);
}

void ForwardJob::add_to_outputs(const RouteGroup& group, int rows, TileScratch& scratch) const {
  for (int i = 0; i < group.count; ++i) {
    const Route& route = workspace_.plan().route(group.first + i);
    const float weight = layer_.router_weight_on_input ? 1.0F : route.weight;
    kernels_.add_scaled(scratch.sums.data() + i * kTileStride, weight, rows,
                        scratch.outputs.data() + route.token * rows);
  }
}

void ForwardJob::write_outputs(RowRange rows, TileScratch& scratch) const {
  const int real_rows = std::min(rows.count, layer_.hidden_size - rows.first);
  for (int token = 0; token < tokens_; ++token) {
    float* values = scratch.outputs.data() + token * rows.count;
    const std::int64_t first = (first_token_ + token) * layer_.hidden_size + rows.first;
    if (addend_ != nullptr) std::transform(values, values + real_rows, addend_ + first, values, std::plus<>());
    write_floats(kernels_, values, real_rows, batch_.output, first);
  }
}

}  // namespace hostmoe::moe
