#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "hostmoe/batch.hpp"
#include "hostmoe/counters.hpp"
#include "hostmoe/export.h"
#include "hostmoe/matrix_copy.hpp"
#include "hostmoe/options.hpp"
#include "hostmoe/stream.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe {

/// A call in progress. Destroying it waits for the call, which still uses the batch's arrays, and drops its error.
class HOSTMOE_API Future {
 public:
  Future() noexcept;
  Future(Future&& other) noexcept;
  Future& operator=(Future&& other) noexcept;
  ~Future();

  /// Whether wait() would return without blocking.
  [[nodiscard]] bool ready() const;

  /// Blocks until the output is written, or throws what made the call fail. Afterwards the future is empty, and
  /// waiting for an empty future does nothing.
  void wait();

  /// Blocks until it is ready or the time has passed, and returns whether it is ready. Inside a task it can overrun: by
  /// a tile for a background call, and to the end for any other.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;

  /// Has the call end as soon as it can, and returns. Unless it was done by then, wait() throws ErrorKind::cancelled.
  /// Another thread may be in wait_for() meanwhile.
  void cancel() const;

 private:
  friend class Layer;
  struct State;
  explicit Future(State* call) noexcept;
  State* call_ = nullptr;
};

/// One layer's experts, packed and placed by Backend::load. Calls may come from any thread; those on one backend run in
/// the order of their submission, apart from those in the background. So one may read the output of another that was
/// submitted before it.
///
/// A call has the experts that the layer held when it was submitted, or when its stream reached it. On the built-in
/// kernels it allocates nothing, except that submit() does when more calls are in flight than ever before.
class HOSTMOE_API Layer {
 public:
  Layer(Layer&& other) noexcept;
  Layer& operator=(Layer&& other) noexcept;
  ~Layer();

  /// Computes the batch and returns when its output is written.
  void forward(const Batch& batch) const;

  /// The same without the weighting and the sum, for a runtime that does those itself. The output is [tokens, top_k,
  /// hidden_size], has zeros for an unused slot, and may not overlap hidden_states. The router_weights are not read.
  void forward_slots(const Batch& batch) const;

  /// Starts the batch and returns, once the queue has room. Its arrays must stay valid, and its inputs unchanged, until
  /// the future is ready. It blocks only while BackendOptions::queue_capacity calls are unfinished.
  [[nodiscard]] Future submit(const Batch& batch) const;

  /// Enqueues the batch on a CUDA stream and returns. Its arrays are device or pinned host memory. The inputs are read
  /// in stream order, so later work on the stream may overwrite them; the output is hostmoe's until the join. It may be
  /// captured in a graph.
  ///
  /// Pageable memory is refused. The arrays must last until the stream has passed the join, and a graph's for as long
  /// as it is launched. A layer has one batch on a stream at a time. Different layers, streams and devices can be in
  /// flight together, and the CPU takes them one after another.
  ///
  /// The first call on a context loads a kernel, and the first of a size allocates pinned memory; both may wait for the
  /// device. Without a CUDA driver it throws Error. Synchronize before cudaDeviceReset, after which the backend refuses
  /// that GPU's streams.
  void enqueue(const Batch& batch, Stream stream, const StreamCallOptions& options = {}) const;

  /// Makes the stream wait for this layer's enqueued batch and deliver its output, and returns. If the batch fails, the
  /// stream goes on with an output of NaN, and the next call on this backend or its layers throws the cause. The cause
  /// also goes to standard error at once. This call throws it only after it has enqueued the delivery.
  ///
  /// Use the stream and the capture of the enqueue. Two instances of one capture must not run at once. A graph that
  /// outlives the backend gives NaN.
  void join(Stream stream) const;

  /// For a layer in place, starts reading these experts from disk, if they are not in memory, and returns once
  /// the disk's queue has taken the reads. Ids count as in a batch. For any other layer it only checks them.
  void fetch(std::span<const int> experts) const;

  /// Says which experts this layer's next call will probably use, the likeliest first, and returns at once. Workers
  /// that would spin read them into the caches instead, until that call begins or other experts are expected. Ids count
  /// as in a batch. The source of a layer in place may be read from now on, until the layer is destroyed.
  void expect(std::span<const int> experts) const;

  /// Leaves these experts out from now on, and frees their memory. It waits for the layer's earlier calls, which still
  /// have them, and holds up no later one. A task may not call it. Experts that are not here are passed over. In place,
  /// it lets the kernel evict their pages first. A layer that shares Matrices cannot drop or load experts.
  /// BackendOptions::while_waiting does not end the wait.
  void drop_experts(std::span<const int> experts);

  /// The reverse, also for experts that the load left out. `source` must be what Backend::load was given, or describe
  /// the same weights. Calls that are submitted after it returns have the experts. The source's sizes, formats, scales,
  /// bias and number in a checkpoint are checked, but not its bytes. Only these experts are read.
  void load_experts(const Experts& source, std::span<const int> experts);

  /// Starts writing matrices into the caller's memory, in the background, and returns. The arrays must stay valid until
  /// the future is ready. A widened layer writes the very blocks that it was loaded from, but more slowly than a packed
  /// one.
  [[nodiscard]] Future write_experts(std::span<const MatrixCopy> copies) const;

  /// The sizes that the copy's arrays must have. Those that it has are not looked at.
  [[nodiscard]] CopyBytes copy_bytes(const MatrixCopy& copy) const;

  /// What its calls have done since the load.
  [[nodiscard]] Counters counters() const;

  [[nodiscard]] int expert_count() const;
  [[nodiscard]] int hidden_size() const;
  [[nodiscard]] int intermediate_size() const;

  /// The memory that the packed weights take, without those that it shares with Matrices.
  [[nodiscard]] std::size_t weight_bytes() const;

  /// How it holds its weights, which is never Layout::automatic. It is widened if any of its projections is.
  [[nodiscard]] Layout layout() const;

  /// How much of weight_bytes() widening has added.
  [[nodiscard]] std::size_t extra_bytes() const;

  /// For each expert, how many slots have named it since the load, even where it was left out or skipped.
  [[nodiscard]] std::vector<std::uint64_t> expert_hits() const;

  /// Returns the same, and counts from 0 again.
  std::vector<std::uint64_t> reset_expert_hits();

  /// A copy of one expert, with the bytes that were loaded, or those that they were quantized to. Throws Error for
  /// weights held in a private form: some from safetensors, and quantized rows that end within a block.
  /// Checkpoint::tensors has those.
  [[nodiscard]] Experts unpack(int expert) const;

 private:
  friend class Backend;
  friend class Future;
  friend class GpuTier;
  struct State;
  explicit Layer(std::shared_ptr<State> state);
  [[nodiscard]] State& state() const;
  [[nodiscard]] Future new_future() const;
  std::shared_ptr<State> state_;
};

}  // namespace hostmoe
