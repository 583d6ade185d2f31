#pragma once

#include <cstddef>
#include <memory>

#include "hostmoe/batch.hpp"
#include "hostmoe/export.hpp"
#include "hostmoe/stream.hpp"

namespace hostmoe {

/// Who multiplies the matrices.
enum class Kernels {
  automatic,  ///< The built-in tiles, and oneDNN for float weights where it is faster.
  builtin,    ///< The built-in tiles alone: the same bits for any thread count, node split and batch size.
  onednn,     ///< oneDNN for every format, on weights decoded to float.
};

struct LayerOptions {
  bool precise = false;  ///< Keep activations in float. By default they are rounded to 8 bits for quantized weights.
  Kernels kernels = Kernels::automatic;
};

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

 private:
  friend class Layer;
  struct Call;
  explicit Future(Call* call) noexcept;
  Call* call_ = nullptr;
};

/// One layer's experts, packed and placed by Backend::load. Calls may come from any thread; those on one backend run
/// in the order of their submission.
class HOSTMOE_API Layer {
 public:
  Layer(Layer&& other) noexcept;
  Layer& operator=(Layer&& other) noexcept;
  ~Layer();

  /// Computes the batch and returns when its output is written.
  void forward(const Batch& batch) const;

  /// Starts the batch and returns, once the queue has room. Its arrays must stay valid, and its inputs unchanged, until
  /// the future is ready.
  [[nodiscard]] Future submit(const Batch& batch) const;

  /// Enqueues the batch on a CUDA stream and returns. Its arrays are device or pinned host memory. The inputs are read
  /// in stream order, so later work on the stream may overwrite them; the output is hostmoe's until the join.
  void submit(const Batch& batch, Stream stream, const StreamCallOptions& options = {}) const;

  /// Makes the stream wait for this layer's submitted batch and deliver its output, and returns. If the batch fails,
  /// the stream goes on with an output of NaN, and the next call on this backend or its layers throws the cause.
  void join(Stream stream) const;

  [[nodiscard]] int expert_count() const;
  [[nodiscard]] int hidden_size() const;
  [[nodiscard]] int intermediate_size() const;

  /// The memory that the packed weights take.
  [[nodiscard]] std::size_t weight_bytes() const;

 private:
  friend class Backend;
  friend class Future;
  struct State;
  explicit Layer(std::shared_ptr<State> state);
  [[nodiscard]] State& state() const;
  std::shared_ptr<State> state_;
};

}  // namespace hostmoe
