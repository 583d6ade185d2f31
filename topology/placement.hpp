// Decides where workers go. A pure function of the cores, so it can be tested on any described machine.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "topology/topology.hpp"

namespace hostmoe::topology {

// Far above any machine; it keeps a mistyped count from exhausting the system's threads.
inline constexpr int kMaxThreads = 4096;

// The workers of one node, which share one part of every matrix.
struct Partition {
  std::optional<int> node;
  int workers = 0;
};

struct Seat {
  int cpu = 0;
  int partition = 0;
  std::vector<int> core_cpus;  // all hardware threads of its core
};

struct Placement {
  std::vector<Seat> seats;  // one for each worker
  std::vector<Partition> partitions;
  bool oversubscribed = false;
  std::vector<std::string> notes;
};

// `threads` of 0 means one for each core. Fewer are spread over nodes and L3 caches, since each has its own path to
// memory. More take the cores' other hardware threads, and then share them.
Placement place_workers(std::span<const Core> cores, int threads);

}  // namespace hostmoe::topology
