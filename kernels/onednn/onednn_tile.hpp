// The Tile contract through oneDNN's matmul, on the calling thread alone.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "kernels/tile.hpp"

namespace hostmoe::kernels {

enum class Operands {
  floats,        // weights of any format, decoded
  decoded_bf16,  // the same, rounded to bf16
  packed_bf16,   // bf16 panels as they are
  packed_int8,   // int8 panels as they are; activations as the two bytes of 16-bit integers
};

// Building a primitive takes too long for a call, so an object serves the projections of one kind.
struct OneDnnKind {
  Operands operands = Operands::floats;
  int columns = 0;  // with floats, any

  [[nodiscard]] bool takes_bf16() const {
    return operands == Operands::decoded_bf16 || operands == Operands::packed_bf16;
  }

  bool operator==(const OneDnnKind&) const = default;
};

// Concurrent calls must pass different values of `thread`.
class OneDnnTile {
 public:
  OneDnnTile() = default;
  OneDnnTile(const OneDnnTile&) = delete;
  OneDnnTile& operator=(const OneDnnTile&) = delete;
  virtual ~OneDnnTile() = default;

  // To be called before the tiles that have these inputs, which are bf16 if the kind takes that, or else floats.
  // Returns false if it cannot hold them exactly enough, which only happens with packed_int8.
  [[nodiscard]] virtual bool take_inputs(std::span<const void* const> inputs, int thread) = 0;

  virtual void multiply(const Tile& tile, ExpandKernel expand, int thread) = 0;

  [[nodiscard]] virtual std::size_t buffer_bytes() const = 0;
};

// Builds every primitive that the tile can need, and buffers for that many threads. Throws Error.
std::unique_ptr<OneDnnTile> make_onednn_tile(const KernelTable& table, OneDnnKind kind, int threads);

}  // namespace hostmoe::kernels
