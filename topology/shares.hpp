// Shares rows out among the partitions, and anything else evenly.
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

// Where one of several even shares of `items` begins. The next share's start is its end. With fewer items than shares,
// the shares that get one are evenly spread.
constexpr int share_start(int share, int shares, int items) {
  return static_cast<int>((std::int64_t{items} * share + shares - 1) / shares);
}

}  // namespace hostmoe::topology
