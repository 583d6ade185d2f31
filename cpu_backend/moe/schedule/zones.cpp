#include "cpu_backend/moe/schedule/zones.hpp"

#include <algorithm>

#include "cpu_backend/moe/schedule/cut.hpp"

namespace hostmoe::moe {
namespace {

using kernels::kPanelRows;
using kernels::kSliceColumns;

enum class Owner { core, cache };

// The workers of each zone of a partition.
std::vector<topology::Partition> owners_in(std::span<const topology::Seat> seats, int partition, Owner owner) {
  std::vector<topology::Partition> owners;
  const topology::Seat* previous = nullptr;
  for (const topology::Seat& seat : seats) {
    if (seat.partition != partition) continue;
    if (previous == nullptr || owner == Owner::core || previous->cache_domain != seat.cache_domain)
      owners.emplace_back();
    ++owners.back().workers;
    previous = &seat;
  }
  return owners;
}

// A partition's rows are a whole number of any of the units that are given here.
MatrixOutline with_zones(const MatrixOutline& matrix, std::span<const topology::Seat> seats, Owner owner, int unit) {
  MatrixOutline zoned{matrix.matrices, matrix.rows, matrix.columns};
  for (int partition = 0; const topology::RowRange rows : matrix.split) {
    const std::vector<topology::Partition> owners = owners_in(seats, partition, owner);
    for (std::size_t zone = 0; const topology::RowRange part : topology::split_rows(rows.count, unit, owners)) {
      zoned.split.push_back({rows.first + part.first, part.count});
      zoned.holders.push_back(owners[zone++].workers);
      zoned.partitions.push_back(partition);
    }
    ++partition;
  }
  return zoned;
}

// The usual cut allows a worker as much more than the mean at each end of its run.
bool is_even(const MatrixOutline& zoned, int workers) {
  constexpr double kMostLoad = 1.07;
  for (std::size_t zone = 0; zone < zoned.split.size(); ++zone) {
    if (1.0 * zoned.split[zone].count * workers > kMostLoad * zoned.split.back().end() * zoned.holders[zone])
      return false;
  }
  return true;
}

MatrixOutline choose_zones(const MatrixOutline& matrix, std::span<const topology::Seat> seats, bool is_down) {
  const int workers = static_cast<int>(seats.size());
  const int unit = is_down ? kPanelRows : kSliceColumns;
  if (MatrixOutline by_core = with_zones(matrix, seats, Owner::core, unit); is_even(by_core, workers)) return by_core;

  // Zones that end within a slice need fragments. With no more slices than workers, those keep to their bounds.
  static_assert(sizeof(float) * 2 * kSliceColumns * kMostZonedRoutes <= kFragmentBytesPerWorker);
  static_assert(kMostZonedRoutes <= kMeetingsPerWorker);
  MatrixOutline by_cache = with_zones(matrix, seats, Owner::cache, unit);
  if (is_down || is_even(by_cache, workers) || matrix.split.back().end() > kSliceColumns * workers) return by_cache;
  return with_zones(matrix, seats, Owner::cache, kPanelRows / matrix.matrices);
}

// On the line, a slice's fragments stand for the panels of one matrix after those of the other. This gives the first
// row of one matrix that is computed at or after a place on the line.
int row_at(const MatrixOutline& matrix, int index, int place) {
  const int fragments_before = place % kSliceColumns / (kPanelRows / matrix.matrices);
  return place / kSliceColumns * kSliceColumns +
         std::clamp(fragments_before - index * kSlicePanels, 0, kSlicePanels) * kPanelRows;
}

void add_shares(const MatrixOutline& zoned, std::vector<std::vector<ZoneShare>>& shares) {
  auto worker = shares.begin();
  for (std::size_t zone = 0; zone < zoned.split.size(); ++zone) {
    for (int share = 0; share < zoned.holders[zone]; ++share, ++worker) {
      for (int index = 0; index < zoned.matrices; ++index) {
        const int first = row_at(zoned, index, zoned.split[zone].first);
        const int end = row_at(zoned, index, zoned.split[zone].end());
        worker->push_back({zoned.partitions[zone], {first, end - first}, share, zoned.holders[zone]});
      }
    }
  }
}

}  // namespace

Zones make_zones(const Outline& outline, std::span<const topology::Seat> seats) {
  Zones zones{outline, std::vector<std::vector<ZoneShare>>(seats.size())};
  for (MatrixOutline* matrix : {&zones.outline.first, &zones.outline.down}) {
    MatrixOutline zoned = choose_zones(*matrix, seats, matrix == &zones.outline.down);
    add_shares(zoned, zones.shares);
    // Where each partition is one zone, the usual cut keeps to them already.
    if (zoned.split.size() > matrix->split.size()) *matrix = std::move(zoned);
  }
  return zones;
}

}  // namespace hostmoe::moe
