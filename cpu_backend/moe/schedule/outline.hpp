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
  fetch,     // Asks for the experts of an in-place layer, if they may be on disk.
  gate_up,   // Multiplies by gate and up, applies the activation, and encodes the result.
  down,      // Multiplies by down, and sums each token's experts unless the next phase does.
  sum,       // Sums each token's experts, if many workers have shared the rows of down for a long chunk.
  cool,      // Lets the experts that a prompt has fetched be evicted first, if memory is short.
  place,     // Moves the pages of in-place experts that are new to the nodes of the workers that read them.
  multiply,  // Multiplies by the one projection of a Matrices, and writes each slot's product.
};

inline constexpr std::array<std::string_view, 9> kPhaseNames = {"count", "prepare", "fetch", "gate_up", "down",
                                                                "sum",   "cool",    "place", "multiply"};

constexpr bool has_products(PhaseKind kind) {
  return kind == PhaseKind::gate_up || kind == PhaseKind::down || kind == PhaseKind::multiply;
}

// The matrices that one phase goes through together. They have the same sizes, but their formats may differ.
struct MatrixOutline {
  int matrices = 0;
  int rows = 0;
  int columns = 0;                          // This includes the padding to whole blocks.
  std::vector<topology::RowRange> split{};  // This has the rows of each partition, with the padding that is computed.

  // This is empty if the split follows the workers. If it follows memory that cannot be moved, or has zones, this has
  // the number of workers for each of its ranges.
  std::vector<int> holders{};

  // This is empty unless the ranges are zones. It then has the partition of each. See zones.hpp.
  std::vector<int> partitions{};

  [[nodiscard]] int partition_of(int range) const { return partitions.empty() ? range : partitions[range]; }
};

// The most that a chunk may have. See chunk_limits.
struct ChunkLimits {
  int tokens = 0;
  int routes = 0;

  bool operator==(const ChunkLimits&) const = default;
};

struct Outline {
  std::vector<PhaseKind> phases;  // Each chunk goes through these.
  int workers;
  int experts;
  int inputs;            // This is the length of a hidden state.
  MatrixOutline first;   // These read the hidden states: gate and up, up alone, or the projection of a Matrices.
  MatrixOutline down{};  // This is empty if there is no such phase.

  // These are what BackendOptions::workspace_limit allows. A call gets lower ones if the workspace has had to shrink.
  ChunkLimits limits{};

  [[nodiscard]] bool has_down() const { return down.matrices > 0; }
};

}  // namespace hostmoe::moe
