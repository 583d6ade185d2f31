// What all layers of one backend share: the machine, the workers, the kernels and the workspace.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "cpu_backend/moe/workspace.hpp"
#include "cpu_backend/runtime/worker_pool.hpp"
#include "hostmoe/backend.hpp"
#include "kernels/dispatch.hpp"
#include "topology/pages.hpp"
#include "topology/placement.hpp"

namespace hostmoe::moe {

class Engine {
 public:
  explicit Engine(const BackendOptions& options) : Engine(options, kernels::select_tier(options.isa)) {}
  Engine(const BackendOptions& options, const kernels::SelectedTier& tier);

  [[nodiscard]] const kernels::KernelTable& kernels() const { return kernels_; }
  [[nodiscard]] const topology::Topology& topology() const { return topology_; }
  [[nodiscard]] const topology::Placement& placement() const { return placement_; }
  [[nodiscard]] std::span<const topology::Partition> partitions() const { return placement_.partitions; }
  [[nodiscard]] runtime::WorkerPool& pool() { return pool_; }

  // Belongs to the running job.
  [[nodiscard]] Workspace& workspace() { return workspace_; }

  // Untouched memory, bound to the partition's node if the system allows it.
  [[nodiscard]] topology::Pages allocate(int partition, std::size_t bytes);

  [[nodiscard]] BackendInfo info() const;

  // Records and logs a message, unless it has been seen before.
  void warn(const std::string& message);

 private:
  const kernels::KernelTable& kernels_;
  topology::Topology topology_;
  topology::Placement placement_;
  std::function<void(std::string_view)> log_;
  mutable std::mutex warnings_mutex_;
  std::vector<std::string> warnings_;
  Workspace workspace_;
  runtime::WorkerPool pool_;  // last, so that its jobs end before the rest goes
};

}  // namespace hostmoe::moe
