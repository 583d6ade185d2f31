// How fast the workers' CPUs can read their own nodes' memory: the ceiling for a layer with few tokens.
#pragma once

#include <vector>

#include "hostmoe/backend.hpp"
#include "topology/pages.hpp"
#include "topology/topology.hpp"

namespace hostmoe::bench {

class BandwidthProbe {
 public:
  explicit BandwidthProbe(std::vector<WorkerInfo> workers);

  // Enough memory that reading it in turn defeats the caches.
  [[nodiscard]] static std::size_t uncached_bytes(const topology::Topology& topology);
  [[nodiscard]] std::size_t uncached_bytes() const { return uncached_bytes(topology_); }

  // Bytes a second: the median of several passes, of the way of reading that suits the machine best.
  [[nodiscard]] double measure() const;

 private:
  // Runs the action on a thread pinned to each worker's CPU. Returns the seconds from the first start to the last end.
  template <class Action>
  double on_all_workers(Action action) const;

  topology::Topology topology_;
  std::vector<WorkerInfo> workers_;
  std::vector<topology::Pages> buffers_;
};

}  // namespace hostmoe::bench
