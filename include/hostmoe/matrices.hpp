#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <memory>
#include <vector>

#include "hostmoe/batch.hpp"
#include "hostmoe/export.h"
#include "hostmoe/weights.hpp"

namespace hostmoe {

namespace detail {
struct BackendState;
}

/// One projection of all experts, packed and placed by Backend::pack. It serves runtimes that get their weights a
/// tensor at a time, or that compute something of their own between the products.
class HOSTMOE_API Matrices {
 public:
  Matrices(Matrices&& other) noexcept;
  Matrices& operator=(Matrices&& other) noexcept;
  ~Matrices();

  /// Blocks, and sets output[t][j] to hidden_states[t] times the matrix of expert_ids[t][j], or to zeros for an unused
  /// slot. The batch's hidden_states are [tokens, inputs], its output is [tokens, top_k, outputs] and may not overlap
  /// them, and its router_weights are not read.
  void multiply(const Batch& batch) const;

  /// For the Experts of any number of layers on the same backend, which then share this memory and keep it alive. The
  /// caller may add scales and a bias. Such layers take no expert_map and no left_out, and cannot be in place; the
  /// options given to `pack` decide how these weights are held. Matrices in place give their source instead.
  [[nodiscard]] Projection projection() const;

  /// One expert's rows, as Layer::unpack gives them.
  [[nodiscard]] std::vector<std::byte> unpack(int expert) const;

 private:
  friend struct detail::BackendState;
  struct State;
  explicit Matrices(std::unique_ptr<State> state);
  [[nodiscard]] const State& state() const;
  std::unique_ptr<State> state_;
};

}  // namespace hostmoe
