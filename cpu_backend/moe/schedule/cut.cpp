#include "cpu_backend/moe/schedule/cut.hpp"

#include <algorithm>

namespace hostmoe::moe {

using kernels::kPanelRows;
using kernels::kSliceColumns;

Cut::Cut(PhaseKind kind, const Outline& outline, const Chunk& chunk) : kind_(kind), outline_(&outline), chunk_(chunk) {
  switch (kind) {
    case PhaseKind::count:
    case PhaseKind::prepare: break;
    case PhaseKind::gate_up:
    case PhaseKind::multiply: cut_first_matrices(); break;
    case PhaseKind::down: cut_down(); break;
  }
}

// The smallest whole tile is one slice of one group, because it must encode a whole slice of its results. Its fragments
// are the panels of its matrices.
void Cut::cut_first_matrices() {
  const int slices = divide_up(outline_->first.rows, kSliceColumns);
  const int panels_in_tile = outline_->first.matrices * kSlicePanels;
  if (should_fragment(slices * group_count(), slices * panels_in_tile)) fragments_ = panels_in_tile;
}

// The smallest whole tile is one panel through all the groups, because one thread must sum each output in a fixed
// order. Its fragments are runs of groups.
void Cut::cut_down() {
  const int panels = divide_up(outline_->down.rows, kPanelRows);
  groups_per_tile_ = group_count();
  if (group_count() <= 1 || !should_fragment(panels, panels)) return;
  groups_per_tile_ = std::max(group_count() / divide_up(kTilesPerWorker * outline_->workers(), panels), 1);
  fragments_ = divide_up(group_count(), groups_per_tile_);
}

// Fragments leave one sum for each route in every row of so many panels.
bool Cut::should_fragment(int whole_tiles, int panels) const {
  const int workers = outline_->workers();
  return whole_tiles < kTilesPerWorker * workers &&
         sizeof(float) * kPanelRows * panels * chunk_.routes() <= kFragmentBytesPerWorker * workers;
}

// How often the phase goes over a partition's rows.
int Cut::passes() const { return kind_ == PhaseKind::down ? 1 : group_count(); }

// Whole tiles are as tall as still leaves every worker its share. Those in fragments are as short as they can be.
Cut::Bands Cut::bands(int partition) const {
  const bool is_down = kind_ == PhaseKind::down;
  const MatrixOutline& matrix = is_down ? outline_->down : outline_->first;
  const int unit = is_down ? kPanelRows : kSliceColumns;
  topology::RowRange rows = matrix.split[partition];
  // Shared weights are split in slices, so as down they may end with a panel of nothing but padding.
  rows.count = std::clamp(round_up(matrix.rows, unit) - rows.first, 0, rows.count);

  const int wanted = divide_up(kTilesPerWorker * outline_->partitions[partition].workers, std::max(passes(), 1));
  const int height = fragments_ > 1 ? unit : std::clamp(rows.count / wanted / unit * unit, unit, kernels::kMaxTileRows);
  return {rows, height, divide_up(rows.count, height)};
}

int Cut::tokens_per_tile() const {
  constexpr int kValuesPerTile = 8192;  // So many take a few microseconds, far more than claiming a tile does.
  return divide_up(kValuesPerTile, outline_->inputs);
}

int Cut::tile_count(int partition) const {
  if (!is_about_tokens()) return passes() * bands(partition).count * fragments_;
  if (kind_ == PhaseKind::count && chunk_.sections() == 1) return 0;
  const int encodings = kind_ == PhaseKind::prepare ? divide_up(chunk_.tokens, tokens_per_tile()) : 0;
  // These tiles read no weights, so the partitions simply take them in turn.
  return divide_up(chunk_.sections() + encodings - partition, static_cast<int>(outline_->partitions.size()));
}

TokenTile Cut::token_tile(int partition, int index) const {
  const int number = index * static_cast<int>(outline_->partitions.size()) + partition;
  if (number < chunk_.sections()) return {.section = number};
  const int first = (number - chunk_.sections()) * tokens_per_tile();
  return {.first_token = first, .tokens = std::min(tokens_per_tile(), chunk_.tokens - first)};
}

// Fragments vary fastest, then rows, then groups. So a worker's run of tiles reads one expert's weights in order.
RowTile Cut::row_tile(int partition, int index) const {
  const Bands cut = bands(partition);
  const int fragment = index % fragments_;
  const int pass = index / fragments_ / cut.count;
  const int first_row = cut.rows.first + index / fragments_ % cut.count * cut.height;
  const topology::RowRange rows{first_row, std::min(cut.height, cut.rows.end() - first_row)};
  if (kind_ != PhaseKind::down) {
    const int slices = divide_up(outline_->first.rows, kSliceColumns);
    return {rows, chunk_.groups.subspan(pass, 1), fragment, pass * slices + first_row / kSliceColumns};
  }
  const int first_group = fragment * groups_per_tile_;
  return {rows, chunk_.groups.subspan(first_group, std::min(groups_per_tile_, group_count() - first_group)), fragment,
          first_row / kPanelRows};
}

Cost Cut::cost(int partition, int index) const {
  if (is_about_tokens()) {
    const TokenTile tile = token_tile(partition, index);
    if (!tile.section) return {.bytes = 1.0 * sizeof(float) * tile.tokens * outline_->inputs};
    const int slots = std::min(chunk_.section_slots(), chunk_.slots() - *tile.section * chunk_.section_slots());
    return {.bytes = 2.0 * sizeof(float) * slots};  // A slot has an id and a router weight.
  }
  const bool is_down = kind_ == PhaseKind::down;
  const MatrixOutline& matrix = is_down ? outline_->down : outline_->first;
  const RowTile tile = row_tile(partition, index);
  const double rows = is_down ? tile.rows.count : 1.0 * tile.rows.count / fragments_;
  Cost cost;
  for (const RouteGroup& group : tile.groups) {
    const double weights = rows * matrix.matrices * matrix.columns;
    cost += {weights, rows * matrix.row_bytes, 2 * weights * group.count};
  }
  return cost;
}

}  // namespace hostmoe::moe
