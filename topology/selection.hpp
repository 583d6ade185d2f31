// Narrows the allowed cores to those that the user gives one backend.
#pragma once

#include <span>
#include <vector>

#include "topology/topology.hpp"

namespace hostmoe::topology {

// An empty list leaves everything. The ranks share out what the lists leave.
struct Selection {
  std::vector<int> cpus{};
  std::vector<int> nodes{};
  int rank = 0;
  int ranks = 1;

  [[nodiscard]] bool is_everything() const { return cpus.empty() && nodes.empty() && ranks == 1; }
};

// Never empty. Throws Error for a CPU or node that cannot be used, and for more ranks than cores.
std::vector<Core> select_cores(std::span<const Core> allowed, const Selection& selection);

std::vector<int> cpus_of(std::span<const Core> cores);

}  // namespace hostmoe::topology
