#include "cpu_backend/moe/schedule/line.hpp"

#include <algorithm>

namespace hostmoe::moe {

using kernels::kSliceColumns;

// Partitions without rows are passed over.
Line::Point Line::start_of(int partition) const {
  for (; partition < std::ssize(matrix_->split); ++partition) {
    if (matrix_->split[partition].count > 0) return {partition, matrix_->split[partition].first};
  }
  return end();
}

int Line::height(const Point& point) const {
  return std::min(kBandRows, matrix_->split[point.partition].end() - point.band);
}

int Line::groups(const Point& point) const { return divide_up(experts_[point.expert].count, grain.group_tokens); }

int Line::expert_at(Length work) const {
  return static_cast<int>(std::ranges::upper_bound(experts_, work, {}, &ExpertRoutes::work_before) - experts_.begin()) -
         1;
}

// Each of these three gives the point that follows all of something. For down, a band holds all the experts, and for
// the first matrices only one.
Line::Point Line::after_band(Point point) const {
  const topology::RowRange rows = matrix_->split[point.partition];
  if (point.band + kBandRows < rows.end())
    return {point.partition, point.band + kBandRows, is_down_ ? 0 : point.expert};
  if (!is_down_ && point.expert + 1 < std::ssize(experts_)) return {point.partition, rows.first, point.expert + 1};
  return start_of(point.partition + 1);
}

Line::Point Line::after_expert(Point point) const {
  if (is_down_ && point.expert + 1 < std::ssize(experts_)) return {point.partition, point.band, point.expert + 1};
  return after_band(point);
}

Line::Point Line::after_group(Point point) const {
  if (point.group + 1 < groups(point)) return {point.partition, point.band, point.expert, point.group + 1};
  return after_expert(point);
}

Line::Point Line::point_near(Length distance) const {
  if (distance >= length()) return end();
  Point point;
  while (distance >= Length{matrix_->split[point.partition].end()} * work_) ++point.partition;
  const topology::RowRange rows = matrix_->split[point.partition];
  distance -= Length{rows.first} * work_;

  const auto find_band = [&](int work) {
    const Length band = Length{kBandRows} * work;
    point.band = rows.first + static_cast<int>(distance / band) * kBandRows;
    distance %= band;
  };
  const auto find_expert = [&](int expert_rows) {
    point.expert = expert_at(distance / expert_rows);
    distance -= Length{experts_[point.expert].work_before} * expert_rows;
  };
  if (is_down_) {
    find_band(work_);
    if (grain.whole_bands) return 2 * distance < Length{height(point)} * work_ ? point : after_band(point);
    find_expert(height(point));
  } else {
    find_expert(rows.count);
    find_band(work_of(experts_[point.expert].count));
  }
  return point_within_expert(point, distance);
}

// A band stays with one thread for all of an expert's groups if it can, since it then comes from memory only once.
Line::Point Line::point_within_expert(Point point, Length distance) const {
  const int rows = height(point);
  const int routes = experts_[point.expert].count;
  if (const Length all = Length{rows} * work_of(routes); all <= grain.tolerance) {
    return 2 * distance < all ? point : after_expert(point);
  }
  const int count = groups(point);
  if (count > 1) point.group = static_cast<int>(distance / rows * count / routes);
  const int first = topology::share_start(point.group, count, routes);
  const Length work = work_of(topology::share_start(point.group + 1, count, routes) - first);
  distance -= Length{first} * rows;

  int step = kBandRows;
  while (step > grain.least_rows && step * work > grain.tolerance) step /= 2;
  const int below = static_cast<int>(distance / (step * work)) * step;
  const int above = std::min(below + step, rows);
  point.row = 2 * distance < (below + above) * work ? below : above;
  return point.row == rows ? after_group(point) : point;
}

Piece Line::take(Point& from, const Point& to) const {
  const ExpertRoutes& routes = experts_[from.expert];
  const int count = groups(from);
  const int first = topology::share_start(from.group, count, routes.count);
  const int last = topology::share_start(from.group + 1, count, routes.count);
  const topology::RowRange band{from.band, height(from)};
  const bool ends_here = Point{to.partition, to.band, to.expert, to.group, from.row} == from;
  int rows = (ends_here ? to.row : band.count) - from.row;

  Piece piece{matrix_->partition_of(from.partition),
              band,
              {band.first + from.row, rows},
              {routes.expert, routes.first + first, last - first, routes.count}};
  if (const int into_slice = piece.rows.first % kSliceColumns; !is_down_ && (into_slice != 0 || rows < kSliceColumns)) {
    rows = kernels::kPanelRows / matrix_->matrices;
    piece.rows = {piece.rows.first - into_slice, kSliceColumns};
    piece.fragment = into_slice / rows;
    // No group has less work than reading takes, so this numbers them.
    piece.meeting =
        piece.rows.first / kSliceColumns * (work_ / kReadingWork) + (routes.work_before + first) / kReadingWork;
  } else if (!is_down_) {
    piece.rows.count = rows -= rows % kSliceColumns;
  }
  from.row += rows;
  if (from.row == band.count) from = after_group(from);
  return piece;
}

}  // namespace hostmoe::moe
