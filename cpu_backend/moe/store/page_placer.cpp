#include "cpu_backend/moe/store/page_placer.hpp"

#include <algorithm>
#include <numeric>

#include "kernels/rounding.hpp"
#include "topology/paging.hpp"

namespace hostmoe::moe {
namespace {

using Split = std::vector<topology::RowRange>;

// A split counts as local from this share on. Pages on its edges, and large ones most of all, keep it below 1.
constexpr double kLocalEnough = 0.7;

// Pages that are not mapped in are nowhere, and a few that happen to be say nothing of the rest.
bool is_conclusive(const std::vector<std::vector<int>>& census, std::size_t experts) {
  std::size_t found = 0;
  for (const std::vector<int>& holders : census) found += std::reduce(holders.begin(), holders.end());
  return 2 * found > census.size() * experts;
}

// The share of the pages counted that lie on the node which the split gives them.
double local_share(const std::vector<std::vector<int>>& census, const Split& split, int row_unit) {
  int found = 0;
  int local = 0;
  for (std::size_t partition = 0; partition < split.size(); ++partition) {
    for (int unit = split[partition].first / row_unit; unit < split[partition].end() / row_unit; ++unit) {
      found += std::reduce(census[unit].begin(), census[unit].end());
      local += census[unit][partition];
    }
  }
  return 1.0 * local / found;
}

// Gives each partition as many units of rows as it holds the most pages of.
Split split_by_holders(const std::vector<std::vector<int>>& census, int row_unit) {
  Split split(census.front().size());
  for (const std::vector<int>& holders : census)
    split[std::ranges::max_element(holders) - holders.begin()].count += row_unit;
  for (std::size_t partition = 1; partition < split.size(); ++partition)
    split[partition].first = split[partition - 1].end();
  return split;
}

}  // namespace

PagePlacer::PagePlacer(std::vector<Rows> projections, std::span<const topology::Partition> partitions,
                       std::span<const int> held_experts)
    : placed_(projections.front().source->experts) {
  for (const topology::Partition& partition : partitions) nodes_.push_back(partition.node.value());
  for (Rows& rows : projections) examine(projections_.emplace_back(Projection{std::move(rows)}), held_experts);
}

// Pinned pages cannot move, nor those that another process maps too, and a huge page moves only as a whole. One trial
// shows them all.
void PagePlacer::examine(Projection& projection, std::span<const int> held_experts) const {
  const Rows& rows = projection.rows;
  if (rows.source->is_transposed() || held_experts.empty()) {
    projection.is_movable = false;
    return;
  }
  move(rows, held_experts.front());
  const Census trial = take_census(rows, held_experts.first(1));
  projection.is_movable = !is_conclusive(trial, 1) || local_share(trial, rows.split, rows.row_unit) >= kLocalEnough;
  if (projection.is_movable) return;

  constexpr std::size_t kSampledExperts = 16;
  std::vector<int> sample;
  for (std::size_t i = 0; i < held_experts.size(); i += divide_up(held_experts.size(), kSampledExperts))
    sample.push_back(held_experts[i]);
  const Census census = take_census(rows, sample);
  Split held = split_by_holders(census, rows.row_unit);
  if (is_conclusive(census, sample.size()) && local_share(census, held, rows.row_unit) >= kLocalEnough)
    projection.held_split = std::move(held);
}

PagePlacer::Census PagePlacer::take_census(const Rows& rows, std::span<const int> experts) const {
  Census census(rows.split.back().end() / rows.row_unit, std::vector<int>(nodes_.size()));
  std::vector<const std::byte*> middles(census.size());
  for (const int expert : experts) {
    for (int unit = 0; unit < std::ssize(middles); ++unit) {
      middles[unit] =
          rows.source->address(expert, std::min(unit * rows.row_unit + rows.row_unit / 2, rows.source->rows - 1));
    }
    for (std::size_t unit = 0; const int node : topology::nodes_of_pages(middles)) {
      if (const auto found = std::ranges::find(nodes_, node); found != nodes_.end())
        ++census[unit][found - nodes_.begin()];
      ++unit;
    }
  }
  return census;
}

void PagePlacer::move(const Rows& rows, int expert) const {
  const auto start_of = [&](int row) { return rows.source->address(expert, std::min(row, rows.source->rows - 1)); };
  for (std::size_t partition = 0; partition < nodes_.size(); ++partition) {
    const topology::RowRange range = rows.split[partition];
    topology::move_pages({start_of(range.first), start_of(range.end())}, nodes_[partition]);
  }
}

void PagePlacer::place(int expert) {
  if (placed_[expert].exchange(true, std::memory_order_relaxed)) return;
  for (const Projection& projection : projections_) {
    if (projection.is_movable) move(projection.rows, expert);
  }
}

}  // namespace hostmoe::moe
