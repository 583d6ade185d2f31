// Cuts one phase of one chunk into tiles. The cut decides which thread computes a value, and never what the value is.
// It is a pure function of the outline and the routing, and it allocates nothing.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "cpu_backend/moe/schedule/chunk.hpp"
#include "cpu_backend/moe/schedule/outline.hpp"

namespace hostmoe::moe {

// A phase ends with workers idle for half a tile on average, which is about 6% of it at this count.
inline constexpr int kTilesPerWorker = 8;

// If a phase has fewer tiles than that, each is cut into fragments, which leave their sums in memory until the last has
// finished. More sums than this would leave the L2 caches, and cost more than the idle workers do.
inline constexpr std::size_t kFragmentBytesPerWorker = std::size_t{256} << 10;

inline constexpr int kSlicePanels = kernels::kSliceColumns / kernels::kPanelRows;

// A tile of `count` or `prepare`. It handles one section of the slots, or else it encodes some tokens.
struct TokenTile {
  std::optional<int> section{};
  int first_token = 0;  // This counts from the chunk's start.
  int tokens = 0;
};

// A tile of a phase that multiplies. It takes some rows through some route groups.
struct RowTile {
  topology::RowRange rows;
  std::span<const RouteGroup> groups;  // There is exactly one, except in `down`.

  // If the phase is in fragments, this is one of them, and `whole` numbers the tile that they make up. A fragment of
  // `down` has only some of the groups. Any other has all the tile's rows here, but multiplies only one panel of one
  // matrix: those of the first matrix come first.
  int fragment = 0;
  int whole = 0;
};

// What a tile asks of the machine.
struct Cost {
  double weights = 0;     // How many weights it reads.
  double bytes = 0;       // The size of those weights or, in a TokenTile, of its share of the batch as floats.
  double operations = 0;  // Multiplications and additions, each counted.

  Cost& operator+=(const Cost& other) {
    weights += other.weights;
    bytes += other.bytes;
    operations += other.operations;
    return *this;
  }
};

class Cut {
 public:
  // The outline and the chunk's groups must outlive the cut.
  Cut(PhaseKind kind, const Outline& outline, const Chunk& chunk);

  [[nodiscard]] PhaseKind kind() const { return kind_; }

  // How many fragments make up a whole tile. It is 1 if the tiles are whole.
  [[nodiscard]] int fragments() const { return fragments_; }

  // Fragments count as tiles here. A phase without any tile is left out.
  [[nodiscard]] int tile_count(int partition) const;

  // Use the one that suits the phase.
  [[nodiscard]] TokenTile token_tile(int partition, int index) const;
  [[nodiscard]] RowTile row_tile(int partition, int index) const;

  [[nodiscard]] Cost cost(int partition, int index) const;

 private:
  // A partition's rows, as bands that are each one tile tall.
  struct Bands {
    topology::RowRange rows;
    int height;
    int count;
  };

  void cut_first_matrices();
  void cut_down();
  [[nodiscard]] bool should_fragment(int whole_tiles, int panels) const;
  [[nodiscard]] bool is_about_tokens() const { return kind_ == PhaseKind::count || kind_ == PhaseKind::prepare; }
  [[nodiscard]] int group_count() const { return static_cast<int>(chunk_.groups.size()); }
  [[nodiscard]] int passes() const;
  [[nodiscard]] Bands bands(int partition) const;
  [[nodiscard]] int tokens_per_tile() const;

  PhaseKind kind_;
  const Outline* outline_;
  Chunk chunk_;
  int fragments_ = 1;
  int groups_per_tile_ = 1;
};

}  // namespace hostmoe::moe
