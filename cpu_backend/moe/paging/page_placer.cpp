#include "cpu_backend/moe/paging/page_placer.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <numeric>

#include "base/rounding.hpp"
#include "topology/paging.hpp"

namespace hostmoe::moe {
namespace {

using Split = std::vector<topology::RowRange>;

// A split counts as local from this share on. Pages on its edges, and large ones most of all, keep it below 1.
constexpr double kLocalEnough = 0.7;

// This is a transparent huge page, and the largest folio of the page cache, where a small page has 4 KiB.
constexpr std::size_t kLargePageBytes = std::size_t{2} << 20;

// Rows of padding count as the last real one.
const std::byte* start_of_row(const PagePlacer::Rows& rows, int expert, int row) {
  return rows.source->view(expert).codes_of(std::min(row, rows.source->rows - 1));
}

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

// In the background, the kernel joins small pages into huge ones, each on a single node. That would undo the placing.
// All the experts in one array or file are marked as one stretch, so that the process's mappings stay few.
void keep_pages_apart(const sources::Source& source) {
  std::map<const io::Mapping*, std::span<const std::byte>> stretches;
  for (int expert = 0; expert < source.experts; ++expert) {
    const auto& [codes, mapping] = source.extents(expert).front();
    std::span<const std::byte>& stretch = stretches.try_emplace(mapping, codes).first->second;
    stretch = {std::min(stretch.data(), codes.data()),
               std::max(stretch.data() + stretch.size(), codes.data() + codes.size())};
  }
  for (const auto& [mapping, stretch] : stretches) topology::stop_joining_pages(stretch);
}

}  // namespace

PagePlacer::PagePlacer(std::vector<Rows> projections, std::span<const topology::Partition> partitions,
                       std::span<const int> held_experts)
    : placed_(projections.front().source->experts) {
  for (const topology::Partition& partition : partitions) nodes_.push_back(partition.node.value());
  for (Rows& rows : projections) examine(projections_.emplace_back(Projection{std::move(rows)}), held_experts);
}

// Pinned pages cannot move, nor those that another process maps too. One trial shows both. A page that is not mapped in
// cannot be tried, and is most likely a file's, which can move.
bool PagePlacer::can_move(const std::byte* address) const {
  const std::optional<int> home = topology::node_of_page(address);
  if (!home) return true;
  // A gigantic page would go back and forth for each of its experts, so it counts as one that cannot move.
  const int other = nodes_[nodes_.front() == *home ? 1 : 0];
  const auto neighbours_there = [&] {
    return std::ranges::count_if(std::array{address - kLargePageBytes, address + kLargePageBytes},
                                 [&](const std::byte* each) { return topology::node_of_page(each) == other; });
  };
  const auto before = neighbours_there();
  topology::move_page(address, other);
  const bool moves_alone = topology::node_of_page(address) != home && neighbours_there() <= before;
  topology::move_page(address, *home);
  return moves_alone;
}

void PagePlacer::examine(Projection& projection, std::span<const int> held_experts) const {
  const Rows& rows = projection.rows;
  if (rows.source->view(0).is_transposed()) {
    projection.is_movable = false;
    return;
  }
  // Experts that come later are placed too, so a layer that holds none yet tries its first.
  projection.is_movable =
      can_move(start_of_row(rows, held_experts.empty() ? 0 : held_experts.front(), rows.source->rows / 2));
  if (projection.is_movable) keep_pages_apart(*rows.source);
  if (projection.is_movable || held_experts.empty()) return;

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
  for (const int expert : experts) {
    for (int unit = 0; unit < std::ssize(census); ++unit) {
      const std::optional<int> node =
          topology::node_of_page(start_of_row(rows, expert, unit * rows.row_unit + rows.row_unit / 2));
      if (const auto found = std::ranges::find(nodes_, node.value_or(-1)); found != nodes_.end())
        ++census[unit][found - nodes_.begin()];
    }
  }
  return census;
}

// A large page moves as a whole, so one that two partitions share would end up with the later one. A file that has just
// been written lies in such pages, and so do most large arrays.
//
// Neighbouring experts share large pages too, and are placed by different workers. If one of them were still splitting
// a page, the other's request would return at once, and the page would be unmapped under its moves. So they split in
// turns. After its turn, an expert shares only small pages, and the moves, which take far longer, can run side by side.
void PagePlacer::split_at_edges(const Rows& rows, int expert) {
  const std::lock_guard lock(splitting_);
  for (const topology::RowRange range : rows.split) topology::split_page(start_of_row(rows, expert, range.first));
  topology::split_page(start_of_row(rows, expert, rows.source->rows));
}

void PagePlacer::move(const Rows& rows, int expert) {
  const auto bytes_of = [&](topology::RowRange range) {
    return std::span(start_of_row(rows, expert, range.first), start_of_row(rows, expert, range.end()));
  };
  split_at_edges(rows, expert);
  topology::await_pages(bytes_of({0, rows.source->rows}));

  for (std::size_t partition = 0; partition < nodes_.size(); ++partition)
    topology::move_pages(bytes_of(rows.split[partition]), nodes_[partition]);

  // The page that holds a partition's last byte is the one that the next partition may have taken along.
  for (std::size_t partition = 0; partition < nodes_.size(); ++partition) {
    const std::span<const std::byte> bytes = bytes_of(rows.split[partition]);
    const int node = nodes_[partition];
    if (!bytes.empty() && topology::node_of_page(&bytes.back()).value_or(node) != node)
      return deal_large_pages(rows, expert);
  }
}

// Each large page goes to one of the partitions that have bytes in it, by a lot that is weighted by those bytes. The
// lot steps by the golden ratio from page to page, which evens out soonest. The neighbouring matrices are taken to be
// split like this one, so all the experts in a page agree on its node.
void PagePlacer::deal_large_pages(const Rows& rows, int expert) const {
  constexpr std::size_t kGoldenStep = kLargePageBytes * 618'034 / 1'000'000;
  const std::byte* start = start_of_row(rows, expert, 0);
  const std::size_t stride = start_of_row(rows, expert, 1) - start;
  const std::size_t size = stride * rows.source->rows;
  if (size == 0) return;
  const auto first = reinterpret_cast<std::uintptr_t>(start);
  for (std::uintptr_t page = first - first % kLargePageBytes; page < first + size; page += kLargePageBytes) {
    const std::size_t lead = (page + size - first % size) % size;  // The page begins so far into some matrix.
    const auto bytes_before_row = [&](int row) {
      const std::size_t each = std::min(row * stride, size);
      const std::size_t end = lead + kLargePageBytes;
      return end / size * each + std::min(end % size, each) - std::min(lead, each);
    };
    const std::size_t lot = page / kLargePageBytes * kGoldenStep % kLargePageBytes;
    const auto owner =
        std::ranges::find_if(rows.split, [&](topology::RowRange range) { return lot < bytes_before_row(range.end()); });
    // Moving any byte moves the page. One of the owner's does no harm if the page is smaller after all.
    const std::uintptr_t middle = first + std::min((owner->first + owner->count / 2) * stride, size - 1);
    topology::move_page(start + (std::clamp(middle, page, page + kLargePageBytes - 1) - first),
                        nodes_[owner - rows.split.begin()]);
  }
}

void PagePlacer::place(int expert) {
  if (placed_[expert].exchange(true, std::memory_order_relaxed)) return;
  for (const Projection& projection : projections_) {
    if (projection.is_movable) move(projection.rows, expert);
  }
}

}  // namespace hostmoe::moe
