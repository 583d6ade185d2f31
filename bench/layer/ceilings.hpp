// How fast the workers' CPUs can read their own nodes' memory, and multiply: the ceilings for few tokens and for many.
#pragma once

#include <vector>

#include "hostmoe/backend.hpp"
#include "kernels/contract.hpp"
#include "topology/pages.hpp"
#include "topology/topology.hpp"

namespace hostmoe::bench {

class CeilingProbe {
 public:
  explicit CeilingProbe(std::vector<WorkerInfo> workers);

  // Enough memory that reading it in turn defeats the caches.
  [[nodiscard]] static std::size_t uncached_bytes(const topology::Topology& topology);
  [[nodiscard]] std::size_t uncached_bytes() const { return uncached_bytes(topology_); }

  // The median of several passes, of the way of reading that suits the machine best.
  [[nodiscard]] double read_bytes_per_second() const;

  [[nodiscard]] double operations_per_second(kernels::PeakLoop loop) const;

 private:
  // Runs the action on a thread pinned to each worker's CPU. Returns the seconds from the first start to the last end.
  template <class Action>
  double on_all_workers(Action action) const;

  topology::Topology topology_;
  std::vector<WorkerInfo> workers_;
  std::vector<topology::Pages> buffers_;
  mutable std::size_t passes_ = 0;
};

}  // namespace hostmoe::bench
