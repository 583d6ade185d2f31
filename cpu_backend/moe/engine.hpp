// What all layers of one backend share: the machine, the workers, the kernels and the workspace.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cpu_backend/moe/call/kernel_chooser.hpp"
#include "cpu_backend/moe/call/workspace.hpp"
#include "cpu_backend/moe/store/host.hpp"
#include "cpu_backend/runtime/worker_pool.hpp"
#include "cpu_backend/tasks/task_runner.hpp"
#include "hostmoe/backend.hpp"
#include "kernels/dispatch.hpp"
#include "topology/pages.hpp"
#include "topology/placement.hpp"

namespace hostmoe::moe {

// Where an engine with these options would put its workers. It starts none.
topology::Placement placement_for(const topology::Topology& machine, const BackendOptions& options);

class Engine final : public StoreHost {
 public:
  explicit Engine(const BackendOptions& options) : Engine(options, kernels::select_tier(options.isa)) {}
  Engine(const BackendOptions& options, const kernels::SelectedTier& tier);

  [[nodiscard]] const kernels::KernelTable& kernels() const override { return kernels_; }
  [[nodiscard]] std::span<const topology::Partition> partitions() const override { return placement_.partitions; }
  [[nodiscard]] runtime::WorkerPool& pool() override { return pool_; }
  [[nodiscard]] topology::Pages allocate(int partition, std::size_t bytes) override;

  [[nodiscard]] const topology::Topology& topology() const { return topology_; }
  [[nodiscard]] const topology::Placement& placement() const { return placement_; }
  [[nodiscard]] tasks::TaskRunner& tasks() { return tasks_; }
  [[nodiscard]] KernelChooser& kernel_chooser() { return kernel_chooser_; }

  // Only the running job may touch the workspace's memory.
  [[nodiscard]] Workspace& workspace() { return workspace_; }

  // Grows the workspace for a new layer's calls, after the jobs that have been accepted so far.
  void make_room_for(const Computation& computation);

  // See Backend::workspace_bytes.
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_.bytes() + kernel_chooser_.buffer_bytes(); }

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
  tasks::TaskRunner tasks_;
  runtime::WorkerPool pool_;  // Its jobs use the members above, so it must be destroyed before them.
  KernelChooser kernel_chooser_;
};

}  // namespace hostmoe::moe
