#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hostmoe/export.h"
#include "hostmoe/layer.hpp"
#include "hostmoe/matrices.hpp"
#include "hostmoe/task_queue.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe {

struct BackendOptions {
  /// The number of workers. 0 takes it from the environment variable HOSTMOE_THREADS, or else gives one for each
  /// physical core that is left to the backend, within the cgroup's quota.
  int threads = 0;

  /// Leaves it only these CPUs, in the operating system's numbering. One that the process may not use is an error.
  std::vector<int> cpus{};

  /// Leaves it only the CPUs of these NUMA nodes, in the operating system's numbering. If both lists are empty,
  /// they are taken from HOSTMOE_CPUS and HOSTMOE_NODES.
  std::vector<int> nodes{};

  /// Leaves it one of `ranks` disjoint shares of the remaining cores, and of the quota. `rank` counts from 0.
  int rank = 0;
  int ranks = 1;

  /// Keeps each worker on one CPU. Without it, the scheduler moves them among the CPUs that are left to the backend.
  bool pin = true;

  /// How long workers and waiting callers spin before they sleep. By default this follows the gaps between calls, up to
  /// 2.5 ms, and is 0 while spinning would take CPU time from others. A given value does not adapt.
  std::optional<std::chrono::microseconds> spin_budget{};

  /// Runs on every worker, all at once and after pinning, with its index in BackendInfo::workers. An exception from it
  /// leaves the constructor.
  std::function<void(int worker)> on_worker_start{};

  /// How many queues TaskQueue::enqueue spreads its callers over; 0 gives one for each worker.
  int queue_shards = 1;

  /// How many tasks may wait in a shard, and how many submitted calls and in-order tasks may be unfinished.
  int queue_capacity = 4096;

  /// The instruction set, such as "avx2" or "portable". Empty takes the one in the environment
  /// variable HOSTMOE_ISA, or else the best that the CPU runs. One that it does not run is an error.
  std::string isa{};

  /// Plans for another machine, given as an hwloc XML file or synthetic description. Nothing is then pinned or bound.
  std::string topology{};

  /// Receives each warning once, on the thread that called into the library. Without it they go to standard error.
  std::function<void(std::string_view)> log{};

  /// For calls on CUDA streams. While this is automatic, HOSTMOE_HANDOFF can name one. Asking for a hand-off that the
  /// driver cannot run makes those calls throw Error.
  Handoff handoff = Handoff::automatic;

  /// The most tokens that a call on a CUDA stream stages in pinned memory at once. A larger batch goes in chunks.
  int staging_tokens = 2048;

  /// Bounds the workspace, in bytes; 0 gives 900 MiB. A batch goes through in chunks that fit, and each chunk reads the
  /// weights again. A limit that is too small for eight tokens and 1,024 slots is exceeded, with a warning.
  std::size_t workspace_limit = 0;

  /// Asks for transparent huge pages for the weights and the workspace, unless HOSTMOE_HUGE_PAGES is 0.
  bool huge_pages = true;

  /// Promises that no two CUDA graphs with calls of this backend run at once on a device. They then share their pinned
  /// staging memory, where otherwise each graph has its own. Graphs that break the promise fail, and give NaN.
  bool graphs_share_staging = false;

  /// Runs every 50 ms or so on a thread that is waiting for the workers in a load or a long blocking call. An exception
  /// from it cancels that load or call, and leaves it. This is the place to look for Ctrl-C.
  std::function<void()> while_waiting{};
};

struct WorkerInfo {
  int cpu = 0;                ///< The operating system's index.
  std::optional<int> node{};  ///< The OS index of the NUMA node that holds its weights, if it has a usable one.
};

struct BackendInfo {
  std::string isa{};
  std::string onednn_version{};
  std::vector<WorkerInfo> workers{};
  bool pinned = false;                  ///< Whether each worker stays on its CPU.
  std::vector<std::string> notes{};     ///< Why workers and memory go where they do, for people to read.
  std::vector<std::string> warnings{};  ///< What the system refused, and what that costs.
};

/// Owns the workers, their queue and one workspace that all its layers share.
class HOSTMOE_API Backend {
 public:
  explicit Backend(const BackendOptions& options = {});
  Backend(Backend&& other) noexcept;
  Backend& operator=(Backend&& other) noexcept;

  /// Shuts down. In a child of fork(), where the backend's calls throw Error, it does nothing.
  ~Backend();

  /// Finishes the calls and tasks already accepted, and stops the workers. Later ones throw Error, and batches that a
  /// CUDA stream has not yet reached give NaN.
  void shut_down();

  /// The same, but those calls and tasks fail with ErrorKind::cancelled. A task that has begun runs to its end.
  void cancel_and_shut_down();

  /// Says whether the caller's own threads need the workers' cores between calls. While they do, workers sleep as
  /// soon as a call ends, unless the spin budget is fixed. It is cheap enough to say before each call.
  void share_cores(bool shared);

  [[nodiscard]] TaskQueue queue() const;

  /// Copies the weights into the memory of the workers' nodes. Unless they stay in place, the source can go afterwards.
  [[nodiscard]] Layer load(const Experts& experts, const LayerOptions& options = {});

  /// The same for one projection: `count` matrices of [outputs, inputs], without scales or a bias. The options may not
  /// map experts, leave any out, or quantize rows that are no multiple of 32. In place, the rows must outlive the
  /// result.
  [[nodiscard]] Matrices pack(const Projection& projection, int count, int outputs, int inputs,
                              const LayerOptions& options = {});

  [[nodiscard]] BackendInfo info() const;

  /// The sums over all its layers and Matrices, past and present, and what the workers have done.
  [[nodiscard]] Counters counters() const;

  /// Records when each call, phase and worker runs, up to a million spans. Stopping returns them as the JSON of
  /// Chrome's trace events, which Perfetto opens.
  void start_trace();
  [[nodiscard]] std::string stop_trace();

  /// The most memory that calls can use beside the weights. It depends on the layers loaded, not on batch sizes.
  /// Background calls add a workspace of their own.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// The hand-off that streams of this CUDA device get. Starts the driver, and throws Error if that cannot be done.
  [[nodiscard]] Handoff probe_cuda(int device = 0) const;

  /// Throws the error of a batch that failed on a CUDA stream, if no other call has reported it yet.
  void check_streams() const;

 private:
  using State = detail::BackendState;
  [[nodiscard]] State& state() const;
  std::shared_ptr<State> state_;
};

}  // namespace hostmoe
