// Times empty tasks through the TaskQueue, beside a pool with one mutex and one condition variable.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "hostmoe/backend.hpp"

namespace hostmoe::bench {

struct QueueTiming {
  std::optional<int> shards;  // none for the plain pool
  int submitters = 0;
  int threads = 0;
  double tasks_per_second = 0;
  std::optional<double> futex_calls_per_task{};  // none if they cannot be counted here
};

// The plain pool first, then each shard count. Each gets about `seconds`, in turns.
std::vector<QueueTiming> time_queues(const BackendOptions& options, std::span<const int> shard_counts, int submitters,
                                     double seconds);

}  // namespace hostmoe::bench
