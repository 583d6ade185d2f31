// The options of a backend and of a load.
#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hostmoe/stream.hpp"

namespace hostmoe {

/// How a Backend is set up. Where a program leaves an option at its default, an environment variable may fill it in:
/// docs/settings.md lists them.
struct BackendOptions {
  /// The number of workers. 0 gives one for each physical core that is left to the backend, within the cgroup's quota.
  int threads = 0;

  /// Leaves it only these CPUs, in the operating system's numbering. One that the process may not use is an error.
  std::vector<int> cpus{};

  /// Leaves it only the CPUs of these NUMA nodes, in the operating system's numbering.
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

  /// How many queues TaskQueue::enqueue spreads its callers over; 0 gives one for each worker. A thread always uses the
  /// same one, and every worker takes from all.
  int queue_shards = 1;

  /// How many tasks may wait in a shard, and how many submitted calls and in-order tasks may be unfinished.
  int queue_capacity = 4096;

  /// The instruction set, such as "avx2" or "portable". Empty takes the best. One that the CPU lacks is an error.
  std::string isa{};

  /// Plans for another machine, given as an hwloc XML file or synthetic description. Nothing is then pinned or bound.
  std::string topology{};

  /// Receives each warning once, on the thread that called into the library. Without it they go to standard error.
  std::function<void(std::string_view)> log{};

  /// For calls on CUDA streams. Asking for a hand-off that the driver cannot run makes those calls throw Error.
  Handoff handoff = Handoff::automatic;

  /// The most tokens that a call on a CUDA stream stages in pinned memory at once. A larger batch goes in chunks. Only
  /// the last overlaps with the GPU's work.
  int staging_tokens = 2048;

  /// Bounds the workspace, in bytes; 0 gives 900 MiB. A batch goes through in chunks that fit, and each chunk reads the
  /// weights again. A limit that is too small for eight tokens and 1,024 slots is exceeded, with a warning.
  std::size_t workspace_limit = 0;

  /// Asks for transparent huge pages for the weights and the workspace.
  bool huge_pages = true;

  /// Promises that no two CUDA graphs with calls of this backend run at once on a device. They then share their pinned
  /// staging memory, where otherwise each graph has its own. Graphs that break the promise fail, and give NaN. So does
  /// every later launch of a graph that shares their memory, until it is captured again.
  bool graphs_share_staging = false;

  /// Runs every 50 ms or so on a thread that is waiting for the workers in a load or a long blocking call. An exception
  /// from it cancels that load or call, and leaves it. This is the place to look for Ctrl-C.
  std::function<void()> while_waiting{};

  /// The most bytes that Layout::automatic spends on speed in this process, beyond the weights' own size. By default
  /// that is under half of the memory that would otherwise stay free.
  std::optional<std::size_t> layout_budget{};

  /// Whether workers read the experts that are expected next in place of spinning. By default they do while trials show
  /// that it saves time.
  std::optional<bool> look_ahead{};
};

/// Who multiplies the matrices.
enum class Kernels {
  automatic,  ///< The built-in kernels, and oneDNN where it is faster: above all for experts with many tokens, on AMX.
  builtin,    ///< The built-in kernels alone: the same bits for any thread count, node split and batch size.
  onednn,     ///< oneDNN for every format: in bf16 or int8 where the CPU has them, and otherwise on floats.
};

/// How a layer holds its weights. On the built-in kernels, all give the same bits.
enum class Layout {
  automatic,  ///< The fastest for which the whole model has room: widened where that gains, else packed, and in place
              ///< for those of a checkpoint's layers that do not fit. It never leaves a program's own arrays in place.
  in_place,   ///< No copy, for models that exceed the memory. The layer keeps Experts::owner, and reads the source in
              ///< each call. If a checkpoint's file changes, the calls that read it fail.
  widened,    ///< Like packed, but IQ1, IQ2 and IQ3 expand to 2.4, 3.3 and 4.3 bits, which compute faster.
  packed,     ///< A copy of the source's size, on the workers' nodes.
};

/// Which of a layer's options the environment may fill in. Turn one off to insist on that option's default.
struct FromEnvironment {
  bool precise = true;
  bool kernels = true;
  bool layout = true;
  bool quantize_bits = true;

  static constexpr FromEnvironment nothing() { return {false, false, false, false}; }
};

/// How a layer is loaded and computed. Where a program leaves an option at its default, an environment variable may
/// fill it in: docs/settings.md lists them.
struct LayerOptions {
  /// Keep activations in float. By default they are rounded to 8 bits for quantized weights, and on some CPUs to bf16
  /// for bf16 and FP8 weights.
  bool precise = false;
  Kernels kernels = Kernels::automatic;
  Layout layout = Layout::automatic;

  /// 8 or 4 rounds float weights, FP8 included, to q8_0 or q4_0. Other formats stay as they are. There is no
  /// calibration. The scales are fp16, so weights below about 1e-5 lose accuracy, and those above 500,000 give NaN.
  int quantize_bits = 0;

  /// If not empty, the layer's expert i is the description's expert_map[i]; it may repeat some and omit others. Ids in
  /// batches, and `left_out`, then count the layer's.
  std::vector<int> expert_map{};

  /// Experts that live elsewhere. Their weights are not read, and slots that name them add nothing.
  std::vector<int> left_out{};

  /// Refuses a copy that exceeds the free memory of the system or the container, and shrinks the workspace to fit
  /// beside the weights. Turn it off to rely on swap: Layout::automatic then copies every layer.
  bool check_memory = true;

  /// Gets the experts packed so far and those to pack, on the thread that loads. An exception from it ends the load.
  /// It is not called if there are none.
  std::function<void(int done, int total)> progress{};

  FromEnvironment from_environment{};

  /// For Layout::automatic: how many layers, or Matrices, the program loads of this model. With 0 it leaves room for
  /// all of the checkpoint's layers, or for 128 like this one if they are the program's own arrays. As it may load
  /// fewer than 128, half of the free memory is then allowed for packing, and a thirty-second for widening.
  int model_layers = 0;
};

}  // namespace hostmoe
