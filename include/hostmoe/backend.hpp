#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hostmoe/export.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe {

struct BackendOptions {
  /// The number of workers; 0 gives one for each physical core that the process may use.
  int threads = 0;

  /// The instruction set of the built-in tiles, "portable" or "avx2"; empty picks the best that the CPU runs.
  std::string isa{};

  /// Plans for another machine, given as an hwloc XML file or synthetic description. Nothing is then pinned or bound.
  std::string topology{};

  /// Receives each warning once, on the thread that called into the library. The library itself prints nothing.
  std::function<void(std::string_view)> log{};

  /// For calls on CUDA streams. Asking for a hand-off that the driver cannot run makes those calls throw Error.
  Handoff handoff = Handoff::automatic;

  /// The most tokens that a call on a CUDA stream stages in pinned memory at once. A larger batch goes in chunks.
  int staging_tokens = 2048;
};

struct WorkerInfo {
  int cpu = 0;                ///< The operating system's index.
  std::optional<int> node{};  ///< The OS index of the NUMA node that holds its weights, if it has a usable one.
};

struct BackendInfo {
  std::string isa{};
  std::string onednn_version{};
  std::vector<WorkerInfo> workers{};
  std::vector<std::string> notes{};     ///< Why workers and memory go where they do, for people to read.
  std::vector<std::string> warnings{};  ///< What the system refused, and what that costs.
};

/// Owns the workers, their queue and one workspace that all its layers share.
class HOSTMOE_API Backend {
 public:
  explicit Backend(const BackendOptions& options = {});
  Backend(Backend&& other) noexcept;
  Backend& operator=(Backend&& other) noexcept;

  /// Finishes the calls already submitted and stops the workers. Later calls on its layers throw Error, and
  /// batches that a CUDA stream has not yet reached give NaN. It must precede the end of any CUDA context it has used.
  ~Backend();

  /// Copies the weights into the memory of the workers' nodes; the source is not needed afterwards.
  [[nodiscard]] Layer load(const Experts& experts, const LayerOptions& options = {});

  [[nodiscard]] BackendInfo info() const;

  /// The most memory that calls can use beside the weights. It depends on the layers loaded, not on batch sizes.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// The hand-off that streams of this CUDA device get. Starts the driver, and throws Error if that cannot be done.
  [[nodiscard]] Handoff probe_cuda(int device = 0) const;

  /// Throws the error of a batch that failed on a CUDA stream, if no other call has reported it yet.
  void check_streams() const;

 private:
  friend class Layer;
  struct State;
  [[nodiscard]] State& state() const;
  std::shared_ptr<State> state_;
};

}  // namespace hostmoe
