// The ways of waiting that hostmoe's is compared with. Each runs the library's own jobs, a fork and a join for each
// phase, with the calling thread in the first worker's seat.
#pragma once

#include <memory>

#include "cpu_backend/runtime/job.hpp"
#include "topology/placement.hpp"

namespace hostmoe::bench {

class Pool {
 public:
  virtual ~Pool() = default;
  virtual void run(runtime::Job& job) = 0;
};

struct Seating {
  const topology::Topology& machine;
  const topology::Placement& placement;

  void take_seat(int index) const;
};

std::unique_ptr<Pool> spin_then_poll_pool(Seating seating);  // spins 50 ms, then sleeps 1 ms at a time
std::unique_ptr<Pool> condition_variable_pool(Seating seating);
std::unique_ptr<Pool> spin_then_block_pool(Seating seating);  // spins 50 ms, then a condition variable
std::unique_ptr<Pool> openmp_pool(Seating seating);           // null if built without OpenMP

}  // namespace hostmoe::bench
