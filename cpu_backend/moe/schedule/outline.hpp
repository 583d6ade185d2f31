// All that the schedule knows of a layer and of the machine. It holds no weights, so any layer can be planned for any
// machine.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "topology/shares.hpp"

namespace hostmoe::moe {

enum class PhaseKind {
  count,     // Counts each expert's routes, if the chunk has too many for one tile of `prepare` to do it.
  prepare,   // Sorts the routes by expert, and encodes the hidden states.
  gate_up,   // Multiplies by gate and up, applies the activation, and encodes the result.
  down,      // Multiplies by down, and sums each token's experts.
  multiply,  // Multiplies by the one projection of a Matrices, and writes each slot's product.
};

inline constexpr std::array<std::string_view, 5> kPhaseNames = {"count", "prepare", "gate_up", "down", "multiply"};

// The matrices that one phase goes through together. They have the same sizes, but their formats may differ.
struct MatrixOutline {
  int matrices = 0;
  int rows = 0;
  int columns = 0;       // This includes the padding to whole blocks.
  double row_bytes = 0;  // This is the sum over the matrices.
  std::vector<topology::RowRange> split{};
};

struct Outline {
  std::vector<PhaseKind> phases;  // Each chunk goes through these.
  std::vector<topology::Partition> partitions;
  int experts;
  int inputs;  // This is the length of a hidden state.
  int most_chunk_tokens;
  MatrixOutline first;   // These read the hidden states: gate and up, up alone, or the projection of a Matrices.
  MatrixOutline down{};  // This is empty if there is no such phase.

  [[nodiscard]] int workers() const {
    int count = 0;
    for (const topology::Partition& partition : partitions) count += partition.workers;
    return count;
  }
};

}  // namespace hostmoe::moe
