// Lays all the products of one phase end to end, so that cutting the phase is choosing points on a line.
//
// The line goes through the partitions in order, as the workers do, so an even share of it lies in its worker's own
// memory but for the rounding at the partitions' edges. Within a partition, the first matrices go expert by expert and
// then band by band, which reads the weights in order. Down goes band by band and then expert by expert, which keeps
// the products of an output among neighbouring workers. Then come the expert's route groups, and last the band's rows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cpu_backend/moe/schedule/chunk.hpp"
#include "cpu_backend/moe/schedule/outline.hpp"

namespace hostmoe::moe {

// A partition's rows come in bands of this height, of which the last may be shorter.
inline constexpr int kBandRows = kernels::kMaxTileRows;

inline constexpr int kSlicePanels = kernels::kSliceColumns / kernels::kPanelRows;

// Consecutive routes through one expert, which share one pass over its weights.
struct RouteGroup {
  int expert;
  int first;
  int count;

  // The kernel is chosen by this number. Unlike `count`, it does not depend on how the chunk is cut.
  int expert_routes;
};

// What a kernel multiplies at once: some rows of a band by one route group.
struct Piece {
  int partition;
  topology::RowRange band;
  topology::RowRange rows;
  RouteGroup group;

  // The first matrices must encode whole slices of their results. Where a cut goes through a slice, it comes in
  // fragments. Each has all of the slice in `rows`, but multiplies only one panel of one matrix, and those of the first
  // matrix come first. The fragments of a slice, and no others, have the same `meeting`.
  std::optional<int> fragment{};
  int meeting = 0;
};

class Line {
 public:
  // Distances along the line are in rows times work.
  using Length = std::int64_t;

  struct Point {
    int partition = 0;  // This is an index into the split, and so a zone if that has any.
    int band = 0;       // This is the band's first row.
    int expert = 0;     // This is an index into the chunk's experts.
    int group = 0;
    int row = 0;  // This counts from the band's start. A fragment counts as its share of a slice's rows.

    bool operator==(const Point&) const = default;
  };

  // How finely the line may be cut.
  struct Grain {
    int group_tokens = kernels::kMaxTileTokens;  // An expert's groups are of even size, up to this.
    int least_rows = kBandRows;
    bool whole_bands = false;  // This is only for down, and keeps all of a band's experts together.

    // Where a coarser step than least_rows is no longer than this, it is taken.
    Length tolerance = 0;
  };

  Line() = default;

  // The matrix and the experts must outlive the line.
  Line(const MatrixOutline& matrix, bool is_down, const Chunk& chunk)
      : matrix_(&matrix), experts_(chunk.experts), work_(chunk.work()), is_down_(is_down) {}

  Grain grain;

  [[nodiscard]] Length length() const { return Length{matrix_->split.back().end()} * work_; }

  // The nearest point at which the grain allows a cut.
  [[nodiscard]] Point point_near(Length distance) const;
  [[nodiscard]] Point end() const { return {.partition = static_cast<int>(matrix_->split.size())}; }

  // Returns the longest piece that begins at `from` and does not pass `to`, and moves `from` to its end.
  Piece take(Point& from, const Point& to) const;

 private:
  [[nodiscard]] Point start_of(int partition) const;
  [[nodiscard]] int height(const Point& point) const;
  [[nodiscard]] int groups(const Point& point) const;
  [[nodiscard]] int expert_at(Length work) const;
  [[nodiscard]] Point after_band(Point point) const;
  [[nodiscard]] Point after_expert(Point point) const;
  [[nodiscard]] Point after_group(Point point) const;
  [[nodiscard]] Point point_within_expert(Point point, Length distance) const;

  const MatrixOutline* matrix_ = nullptr;
  std::span<const ExpertRoutes> experts_;
  int work_ = 0;
  bool is_down_ = false;
};

}  // namespace hostmoe::moe
