#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <memory>
#include <string>

#include "hostmoe/backend_info.hpp"
#include "hostmoe/export.h"
#include "hostmoe/layer.hpp"
#include "hostmoe/matrices.hpp"
#include "hostmoe/options.hpp"
#include "hostmoe/task_queue.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe {

/// Owns the workers, their queue and one workspace that all its layers share. Its layers may outlive it, but then throw
/// ErrorKind::shut_down when called. So do those that a child of fork() inherits; the child can make a backend of its
/// own.
///
/// Its threads block all signals but those of their own faults and SIGPROF. No wait of hostmoe's is a cancellation
/// point, so pthread_cancel takes effect after the call.
class HOSTMOE_API Backend {
 public:
  /// Starts the workers. If HOSTMOE_WATCH names a folder, it also offers its counters and its trace as files there, and
  /// throws Error if it cannot.
  explicit Backend(const BackendOptions& options = {});
  Backend(Backend&& other) noexcept;
  Backend& operator=(Backend&& other) noexcept;

  /// Shuts down. In a child of fork(), where the backend's calls throw Error, it does nothing.
  ~Backend();

  /// Finishes the calls and tasks already accepted, and stops the workers. Later ones throw Error, and batches that a
  /// CUDA stream has not yet reached give NaN. In a task it throws Error.
  void shut_down();

  /// The same, but those calls and tasks fail with ErrorKind::cancelled. A task that has begun runs to its end.
  void cancel_and_shut_down();

  /// Says whether the caller's own threads need the workers' cores between calls. While they do, workers sleep as
  /// soon as a call ends, unless the spin budget is fixed. It is cheap enough to say before each call. A Crew does
  /// better, if those threads can compute the call themselves.
  void share_cores(bool shared);

  /// For running your own callables on the workers.
  [[nodiscard]] TaskQueue queue() const;

  /// Copies the weights into the memory of the workers' nodes. Unless they stay in place, the source can go afterwards.
  /// It blocks, but works in the background, so calls on other layers overtake it.
  ///
  /// Throws ErrorKind::out_of_memory if the copy and its smallest workspace exceed the free memory, in which caches
  /// count and swap does not. In place, keep arrays that have no Experts::owner alive until the layer and its futures
  /// are destroyed.
  [[nodiscard]] Layer load(const Experts& experts, const LayerOptions& options = {});

  /// The same for one projection: `count` matrices of [outputs, inputs], without scales or a bias. The options may not
  /// map experts, leave any out, or quantize rows that are no multiple of 32. In place, the rows must outlive the
  /// result.
  [[nodiscard]] Matrices pack(const Projection& projection, int count, int outputs, int inputs,
                              const LayerOptions& options = {});

  [[nodiscard]] BackendInfo info() const;

  /// The sums over all its layers and Matrices, past and present, and what the workers have done.
  [[nodiscard]] Counters counters() const;

  /// Records when each call, phase and worker runs, up to a million spans. Starting drops what has been recorded, and
  /// so does a reader of the trace that HOSTMOE_WATCH offers.
  void start_trace();

  /// Returns the spans as the JSON of Chrome's trace events, which Perfetto opens. A call has the category "call", its
  /// layer's name, and its tokens as an argument.
  [[nodiscard]] std::string stop_trace();

  /// The most memory that calls can use beside the weights. It depends on the layers loaded, not on batch sizes.
  /// Background calls add a workspace of their own.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// The hand-off that streams of this CUDA device get. Starts the driver, and throws Error if that cannot be done. It
  /// tries one round on a stream and one in a graph, and warns if it must fall back on host functions.
  [[nodiscard]] Handoff probe_cuda(int device = 0) const;

  /// Throws the error of a batch that failed on a CUDA stream, if no other call has reported it yet.
  void check_streams() const;

 private:
  friend class Crew;
  friend struct detail::BackendState;
  using State = detail::BackendState;
  [[nodiscard]] State& state() const;
  std::shared_ptr<State> state_;
};

}  // namespace hostmoe
