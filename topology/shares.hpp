// Shares rows out among the partitions, and a partition's tiles among its workers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "topology/placement.hpp"

namespace hostmoe::topology {

struct RowRange {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
};

// Gives each partition consecutive rows in proportion to its workers. Each range is a whole number of units, so the
// last may go beyond `rows`.
std::vector<RowRange> split_rows(int rows, int unit, std::span<const Partition> partitions);

// The tile on which a partition's worker starts. The next worker's first tile is the end of this worker's run.
constexpr int first_tile_of(int rank, int workers, int tiles) {
  return static_cast<int>((std::int64_t{tiles} * rank + workers - 1) / workers);
}

}  // namespace hostmoe::topology
