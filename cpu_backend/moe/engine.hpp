// What all layers of one backend share: the machine, the workers, the kernels and the workspace.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cpu_backend/moe/ahead/coordinator.hpp"
#include "cpu_backend/moe/call/kernel_chooser.hpp"
#include "cpu_backend/moe/call/workspace.hpp"
#include "cpu_backend/moe/layout/speed_probe.hpp"
#include "cpu_backend/moe/meter_list.hpp"
#include "cpu_backend/moe/store/host.hpp"
#include "cpu_backend/runtime/worker_pool.hpp"
#include "cpu_backend/tasks/task_runner.hpp"
#include "hostmoe/backend_info.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/tuning.hpp"
#include "settings/fill_in.hpp"
#include "topology/pages.hpp"
#include "topology/placement.hpp"

namespace hostmoe::moe {

using Settings = settings::Filled<BackendOptions>;

// Where an engine with these options would put its workers. It starts none.
topology::Placement placement_for(const topology::Topology& machine, const Settings& settings);

class Engine final : public StoreHost {
 public:
  explicit Engine(const BackendOptions& options) : Engine(options, kernels::select_tier(options.isa)) {}
  Engine(const BackendOptions& options, const kernels::SelectedTier& tier) : Engine(tier, settings::fill_in(options)) {}

  [[nodiscard]] const kernels::KernelTable& kernels() const override { return kernels_; }
  [[nodiscard]] std::span<const topology::Partition> partitions() const override { return placement_.partitions; }
  [[nodiscard]] runtime::WorkerPool& pool() override { return pool_; }
  [[nodiscard]] topology::Pages allocate(int partition, std::size_t bytes, std::size_t capacity) override;
  void keep_local(std::span<const topology::Pages> memory) override;
  [[nodiscard]] topology::PageSize page_size() const override { return page_size_; }
  [[nodiscard]] bool spans_nodes() const override;

  [[nodiscard]] const topology::Topology& topology() const { return topology_; }
  [[nodiscard]] const topology::Placement& placement() const { return placement_; }
  [[nodiscard]] kernels::Prefetch prefetch() const { return tuning_.prefetch; }
  [[nodiscard]] std::size_t workspace_limit() const { return workspace_limit_; }
  [[nodiscard]] tasks::TaskRunner& tasks() { return tasks_; }
  [[nodiscard]] KernelChooser& kernel_chooser() { return kernel_chooser_; }

  [[nodiscard]] LayoutAdvice layout_advice();

  // This is null if looking ahead is turned off, or if the workers never spin.
  [[nodiscard]] std::shared_ptr<ahead::Coordinator> look_ahead() const { return pool_.spins() ? look_ahead_ : nullptr; }

  // Returns the options that a load goes by once the environment has had its say, and notes what it said.
  [[nodiscard]] LayerOptions fill_in(const LayerOptions& given, settings::Obstacles obstacles);

  // The scratch memory of calls. Background calls have their own, and only the job that is running may touch either.
  [[nodiscard]] Workspace& workspace(bool background = false) {
    return background ? background_workspace_ : workspace_;
  }

  // Grows the workspace for a new layer's calls, after the jobs that have been accepted so far.
  void make_room_for(const Computation& computation);

  // See Backend::workspace_bytes.
  [[nodiscard]] std::size_t workspace_bytes() const {
    return workspace_.bytes() + background_workspace_.bytes() + kernel_chooser_.buffer_bytes();
  }

  [[nodiscard]] MeterList& meters() { return meters_; }

  // The sums over all layers, past and present, and what the workers have done.
  [[nodiscard]] Reading reading() const;
  [[nodiscard]] Counters counters() const { return reading().all; }

  [[nodiscard]] BackendInfo info() const;

  // Records and logs a message, unless it has been seen before.
  void warn(const std::string& message);

 private:
  Engine(const kernels::SelectedTier& tier, const Settings& settings);

  const kernels::KernelTable& kernels_;
  kernels::Tuning tuning_;
  topology::PageSize page_size_;
  std::size_t workspace_limit_;
  std::optional<std::size_t> layout_budget_;
  int ranks_;
  topology::Topology topology_;
  topology::Placement placement_;
  std::function<void(std::string_view)> log_;
  mutable std::mutex messages_mutex_;  // It also guards the notes in placement_, to which loads add.
  std::vector<std::string> warnings_;

  // These count over all loads, and are guarded by the same mutex.
  double loaded_bytes_ = 0;
  double remote_bytes_ = 0;
  double reported_remote_share_ = 0;

  MeterList meters_;
  Workspace workspace_;
  Workspace background_workspace_;
  std::shared_ptr<ahead::Coordinator> look_ahead_;
  tasks::TaskRunner tasks_;
  runtime::WorkerPool pool_;  // Its jobs use the members above, so it must be destroyed before them.
  KernelChooser kernel_chooser_;
  SpeedProbe speed_probe_{*this, kernel_chooser_};
};

}  // namespace hostmoe::moe
