// Cuts one phase of one chunk into tiles of even cost. The cut decides which thread computes a value, and, on the
// built-in kernels, never what the value is. It is a pure function of the outline and the routing. It allocates
// nothing, and its time does not depend on the number of workers: a tile's contents are worked out by the thread that
// runs it.
#pragma once

#include <cstddef>
#include <optional>

#include "cpu_backend/moe/schedule/line.hpp"

namespace hostmoe::moe {

// A phase is cut into fragments only if they stay within these bounds: see Cut::choose_grain, and zones.cpp.
inline constexpr std::size_t kFragmentBytesPerWorker = std::size_t{16} << 10;
inline constexpr int kMeetingsPerWorker = 64;

// Whether down has enough bands to give each of so many workers whole ones. A tile then sums its own outputs. Otherwise
// the tiles leave a product for each route in the workspace, and those are summed afterwards.
bool sums_within_tiles(const Outline& outline, int workers);

// A step of a phase without products. A tile has a few.
struct Chore {
  std::optional<int> section{};  // In count and prepare, it handles this section of the slots if there is one.
  int first_token = 0;           // Otherwise it encodes or sums these tokens, which count from the chunk's start.
  int tokens = 0;
  topology::RowRange band{};  // This is what it sums.
  int expert = 0;             // This is what it fetches, cools or places.
};

class Cut {
 public:
  // The outline and the chunk must outlive the cut.
  Cut(PhaseKind kind, const Outline& outline, const Chunk& chunk);

  [[nodiscard]] PhaseKind kind() const { return kind_; }

  // How many workers take part, and how many tiles each is dealt. A phase without runs is left out.
  [[nodiscard]] int runs() const { return runs_; }
  [[nodiscard]] int run_length() const { return run_length_; }
  [[nodiscard]] int tiles() const { return runs_ * run_length_; }

  [[nodiscard]] bool has_whole_bands() const { return line_.grain.whole_bands; }

  template <class Visit>
  void for_each_chore(int tile, Visit visit) const {
    const int end = topology::share_start(tile + 1, tiles(), chores_);
    for (int index = topology::share_start(tile, tiles(), chores_); index < end; ++index) visit(chore(index));
  }

  // Calls `visit` with each piece, and with the one that follows it, in this tile or in the next, if there is one.
  template <class Visit>
  void for_each_piece(int tile, std::optional<int> next_tile, Visit visit) const {
    const Line::Point end = start_of(tile + 1);
    for (Line::Point at = start_of(tile); at != end;) {
      const Piece piece = line_.take(at, end);
      visit(piece, at != end ? piece_at(at) : next_tile ? piece_at(start_of(*next_tile)) : std::nullopt);
    }
  }

 private:
  void cut_chores(int chores);
  void cut_products();
  int choose_grain(int workers);
  [[nodiscard]] const MatrixOutline& matrix() const {
    return kind_ == PhaseKind::down ? outline_->down : outline_->first;
  }
  [[nodiscard]] Line::Length least_tile(const MatrixOutline& matrix) const;
  [[nodiscard]] int worthwhile_workers(const MatrixOutline& matrix) const;
  [[nodiscard]] int tokens_per_chore() const;
  [[nodiscard]] Chore chore(int index) const;
  [[nodiscard]] Line::Point start_of(int tile) const;
  [[nodiscard]] std::optional<Piece> piece_at(Line::Point point) const;

  PhaseKind kind_;
  int runs_ = 0;
  int run_length_ = 1;
  int chores_ = 0;
  const Outline* outline_;
  const Chunk* chunk_;
  Line line_;
};

}  // namespace hostmoe::moe
