// The Tile contract through oneDNN: weights of any format are decoded to floats, a piece at a time, and multiplied by
// a matmul primitive on the calling thread alone.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "kernels/tile.hpp"

namespace hostmoe::kernels {

class OneDnnTile {
 public:
  // Builds every primitive that multiply() can need, and buffers for that many concurrent callers.
  explicit OneDnnTile(int threads);
  ~OneDnnTile();

  // The tile's inputs are floats. Concurrent calls must pass different values of `thread`.
  void multiply(const Tile& tile, ExpandKernel expand, int thread) const;

  [[nodiscard]] std::size_t buffer_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string onednn_version();

// The tokens in a tile from which oneDNN beats the table's own float tile; above kMaxTileTokens if it never does.
int onednn_break_even(const KernelTable& table);

}  // namespace hostmoe::kernels
