#include "cpu_backend/moe/engine.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>

#include "kernels/onednn/choice.hpp"
#include "settings/environment.hpp"
#include "topology/cpu_quota.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::moe {
namespace {

topology::Selection selection_of(const BackendOptions& options) {
  return {options.cpus, options.nodes, options.rank, options.ranks};
}

std::string explain_waiting(const BackendOptions& options, bool spins) {
  if (options.spin_budget) return fmt::format("waiting threads spin for {} us, as asked", options.spin_budget->count());
  return spins ? "waiting threads spin for up to 2.5 ms, depending on the gaps between calls, and then sleep"
               : "waiting threads sleep at once, since spinning could take CPU time from others";
}

// Unlike fmt::print, this does not throw if standard error has been closed.
void print_warning(std::string_view warning) {
  std::fputs(fmt::format("hostmoe: warning: {}\n", warning).c_str(), stderr);
}

std::shared_ptr<ahead::Coordinator> coordinator_for(std::optional<bool> asked, const kernels::KernelTable& table,
                                                    const topology::Placement& placement) {
  if (!asked.value_or(true)) return nullptr;
  return std::make_shared<ahead::Coordinator>(table, placement.seats, asked.has_value());
}

// The workspace may grow only while no call uses it. Jobs run one at a time, so growing it in a job makes sure of that.
class WorkspaceGrowth final : public runtime::Job {
 public:
  WorkspaceGrowth(Workspace& workspace, const Computation& computation)
      : workspace_(workspace), computation_(computation) {}

 private:
  bool next_phase(runtime::Phase& /*phase*/) override {
    workspace_.reserve_for(computation_);
    return false;
  }

  void run_tile(runtime::TileId /*tile*/) override {}

  Workspace& workspace_;
  const Computation& computation_;
};

}  // namespace

topology::Placement placement_for(const topology::Topology& machine, const Settings& settings) {
  const BackendOptions& options = settings.options;
  try {
    topology::Placement placement = topology::place_workers(
        machine.cores(), {.threads = options.threads,
                          .selection = selection_of(options),
                          .pin = options.pin,
                          .cpu_quota = machine.is_this_machine() ? topology::read_cpu_quota() : std::nullopt});
    placement.notes.insert(placement.notes.begin(), settings.notes.begin(), settings.notes.end());
    return placement;
  } catch (const Error& error) {
    if (settings.notes.empty()) throw;
    throw Error(error.kind(), fmt::format("{}; {}", error.what(), fmt::join(settings.notes, "; ")));
  }
}

Engine::Engine(const kernels::SelectedTier& tier, const Settings& settings)
    : kernels_(tier.table),
      tuning_(kernels::choose_tuning(kernels_)),
      page_size_(settings.options.huge_pages ? topology::PageSize::huge : topology::PageSize::small),
      workspace_limit_(settings.options.workspace_limit),
      layout_budget_(settings.options.layout_budget),
      ranks_(settings.options.ranks),
      topology_(settings.options.topology),
      placement_(placement_for(topology_, settings)),
      log_(settings.options.log ? settings.options.log : print_warning),
      workspace_(page_size_),
      background_workspace_(page_size_),
      look_ahead_(coordinator_for(settings.options.look_ahead, kernels_, placement_)),
      tasks_(pool_, static_cast<int>(placement_.seats.size()), settings.options),
      pool_(topology_, placement_, settings.options, tasks_, look_ahead_.get()),
      kernel_chooser_(tier, pool_.max_threads(), placement_.l2_bytes) {
  const BackendOptions& options = settings.options;
  if (!tier.warning.empty()) warn(tier.warning);
  for (const std::string& warning : settings::new_warnings()) warn(warning);
  // The variables for loads show in the notes from the start, and a bad one fails early. These two are read apart,
  // because only a real load can tell whether they collide.
  (void)fill_in({.from_environment = {.layout = false}}, {});
  (void)fill_in({.from_environment = {.quantize_bits = false}}, {});
  placement_.notes.push_back(tuning_.note);
  if (!topology_.is_this_machine()) {
    placement_.pinned = false;
    placement_.notes.emplace_back("the topology is a description, not this machine: nothing is pinned or bound");
    return;
  }
  placement_.notes.push_back(explain_waiting(options, pool_.spins()));
  if (const std::error_code error = pool_.pinning_error();
      error && (options.pin || !selection_of(options).is_everything())) {
    placement_.pinned = false;
    warn(fmt::format("cannot pin the workers ({}): they run wherever the system puts them", error.message()));
  }
  if (!options.huge_pages) {
    placement_.notes.emplace_back("huge pages are not used, as asked");
  } else if (!topology::huge_pages_available()) {
    warn("transparent huge pages are off: weights are read through small pages, which is slower");
  }
  // This is a trial, so that a refusal to bind shows before the first layer is loaded.
  for (std::size_t partition = 0; partition < partitions().size(); ++partition) {
    (void)allocate(static_cast<int>(partition), 1, 0);
  }
  if (!topology_.can_locate_memory()) {
    warn(
        "cannot see which NUMA node a page is on, so weights may stay on the wrong one, which is slower: a container "
        "needs CAP_SYS_NICE (docker run --cap-add SYS_NICE)");
  }
}

LayoutAdvice Engine::layout_advice() {
  return {speed_probe_.speeds(), {.scratch = speed_probe_.scratch_bytes(), .budget = layout_budget_, .ranks = ranks_}};
}

LayerOptions Engine::fill_in(const LayerOptions& given, settings::Obstacles obstacles) {
  auto [options, notes] = settings::fill_in(given, obstacles);
  const std::lock_guard lock(messages_mutex_);
  for (std::string& note : notes) {
    if (std::ranges::count(placement_.notes, note) == 0) placement_.notes.push_back(std::move(note));
  }
  return options;
}

topology::Pages Engine::allocate(int partition, std::size_t bytes, std::size_t capacity) {
  topology::Pages pages(bytes, page_size_, capacity);
  const std::optional<int> node = partitions()[partition].node;
  if (node && pages.capacity() > 0) {
    if (const std::error_code error = topology_.bind_memory(pages.data(), pages.capacity(), *node)) {
      warn(fmt::format("cannot bind memory to NUMA nodes ({}): it goes where the workers first touch it",
                       error.message()));
    }
  }
  return pages;
}

bool Engine::spans_nodes() const {
  return topology_.is_this_machine() && partitions().size() > 1 &&
         std::ranges::all_of(partitions(), [](const topology::Partition& each) { return each.node.has_value(); });
}

// Binding is only a preference, and the kernel rather takes another node's free pages than drops this one's page cache.
// The model's own file fills that cache while it loads.
void Engine::keep_local(std::span<const topology::Pages> memory) {
  double loaded = 0;
  double remote = 0;
  for (std::size_t partition = 0; partition < memory.size() && topology_.is_this_machine(); ++partition) {
    const topology::Pages& pages = memory[partition];
    const std::optional<int> node = partitions()[partition].node;
    loaded += static_cast<double>(pages.size());
    if (!node) continue;
    const auto remote_bytes = [&] {
      return topology_.remote_share(pages.data(), pages.size(), *node) * static_cast<double>(pages.size());
    };
    const double spilled = remote_bytes();
    if (spilled == 0) continue;
    // Without room, the move would push earlier layers into swap, which is far worse than another node.
    if (spilled <= static_cast<double>(topology::read_free_memory_on(*node).value_or(0))) {
      topology_.move_memory(pages.data(), pages.size(), *node);
    }
    remote += remote_bytes();
  }

  // A model has many layers, so the warning is repeated only when the share has doubled.
  constexpr double kLeastRemoteShare = 0.01;
  std::unique_lock lock(messages_mutex_);
  loaded_bytes_ += loaded;
  remote_bytes_ += remote;
  if (remote == 0 || remote_bytes_ < loaded_bytes_ * std::max(kLeastRemoteShare, 2 * reported_remote_share_)) return;
  const double share = reported_remote_share_ = remote_bytes_ / loaded_bytes_;
  lock.unlock();
  warn(
      fmt::format("{:.0f}% of the weights loaded so far are not on their workers' NUMA nodes, and are slower to read: "
                  "free memory on those nodes, or use more nodes",
                  100 * share));
}

void Engine::make_room_for(const Computation& computation) {
  WorkspaceGrowth job(workspace_, computation);
  pool_.run(job);
  job.rethrow();
}

Reading Engine::reading() const {
  Reading reading = meters_.total().read();
  pool_.idle_workers().count_naps(reading.all);
  if (look_ahead_) look_ahead_->count(reading.all);
  return reading;
}

BackendInfo Engine::info() const {
  const std::lock_guard lock(messages_mutex_);
  BackendInfo info{.isa = kernels_.isa,
                   .onednn_version = kernels::onednn_version(),
                   .pinned = placement_.pinned,
                   .notes = placement_.notes,
                   .warnings = warnings_};
  for (const topology::Seat& seat : placement_.seats) {
    info.workers.push_back({seat.cpu, placement_.partitions[seat.partition].node});
  }
  return info;
}

void Engine::warn(const std::string& message) {
  {
    const std::lock_guard lock(messages_mutex_);
    if (std::find(warnings_.begin(), warnings_.end(), message) != warnings_.end()) return;
    warnings_.push_back(message);
  }
  log_(message);
}

}  // namespace hostmoe::moe
