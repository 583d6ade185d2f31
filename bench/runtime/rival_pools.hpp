// The ways of waiting that hostmoe's is compared with. Each runs the library's own jobs, a fork and a join for each
// phase, with the calling thread in the first worker's seat.
#pragma once

#include "cpu_backend/runtime/job.hpp"
#include "topology/placement.hpp"

namespace hostmoe::bench {

// Runs a job to its end. Destroying it ends its threads.
using Pool = std::function<void(runtime::Job&)>;

struct Seating {
  const topology::Topology& machine;
  const topology::Placement& placement;

  void take_seat(int index) const;
};

// Its threads spin for that long. Then they either sleep 1 ms at a time, or block on a condition variable.
enum class AfterSpin { poll, block };
Pool thread_pool(Seating seating, std::chrono::nanoseconds spin, AfterSpin after_spin);

Pool openmp_pool(Seating seating);  // It is empty if built without OpenMP.

}  // namespace hostmoe::bench
