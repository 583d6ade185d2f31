#include "topology/shares.hpp"

namespace hostmoe::topology {

std::vector<RowRange> split_rows(int rows, int unit, std::span<const Partition> partitions) {
  const std::int64_t units = (rows + unit - 1) / unit;
  std::int64_t workers = 0;
  for (const Partition& partition : partitions) workers += partition.workers;

  std::vector<RowRange> ranges;
  if (workers == 0) return ranges;
  std::int64_t workers_so_far = 0;
  int first = 0;
  for (const Partition& partition : partitions) {
    workers_so_far += partition.workers;
    const int end = static_cast<int>((units * workers_so_far + workers / 2) / workers) * unit;
    ranges.push_back({first, end - first});
    first = end;
  }
  return ranges;
}

}  // namespace hostmoe::topology
