// Decides where workers go. A pure function of the cores, so it can be tested on any described machine.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "topology/selection.hpp"
#include "topology/topology.hpp"

namespace hostmoe::topology {

// Far above any machine; it keeps a mistyped count from exhausting the system's threads.
inline constexpr int kMaxThreads = 4096;

// Some virtual machines do not tell their caches. This much is the low end of today's cores (Zen 3, Intel's efficiency
// cores), and data that is sized for too small a cache loses less than data that overflows it.
inline constexpr std::size_t kAssumedL2Bytes = std::size_t{512} << 10;

struct PlacementRequest {
  int threads = 0;  // 0: one for each selected core, within the quota
  Selection selection{};
  bool pin = true;
  std::optional<double> cpu_quota{};  // in CPUs, for all ranks together
};

// The workers of one node, which hold and multiply the same rows of every matrix.
struct Partition {
  std::optional<int> node;
  int workers = 0;
};

struct Seat {
  int cpu = 0;
  int partition = 0;
  std::vector<int> core_cpus;   // all hardware threads of its core
  std::vector<int> affinity;    // where the worker may run
  int cache_domain = 0;         // as in Core
  bool slow = false;            // as in Core
  std::size_t cache_bytes = 0;  // its share of the L2 and L3 caches that the selected cores have a right to
};

struct Placement {
  std::vector<Seat> seats;  // one for each worker, in order of partition, L3 cache and CPU
  std::vector<Partition> partitions;
  bool pinned = false;                     // each worker to its seat's CPU
  bool may_spin = false;                   // each worker has a CPU, and the time on it, to itself
  std::size_t l2_bytes = kAssumedL2Bytes;  // the least L2 cache that any worker's core has for itself
  std::vector<std::string> notes;
};

// Fewer workers than cores take the fast ones, spread over nodes and L3 caches, since each has its own path to memory.
// More take the cores' other hardware threads, and then share them.
Placement place_workers(std::span<const Core> allowed, const PlacementRequest& request);

}  // namespace hostmoe::topology
