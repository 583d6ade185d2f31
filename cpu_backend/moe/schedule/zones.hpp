// Gives each cache fixed rows of every matrix, which we call its zone. The usual cut deals gate and up expert by
// expert, so where a row is computed depends on the whole routing. With zones it is known beforehand, and the workers
// that will compute a row can read it ahead.
#pragma once

#include <span>
#include <vector>

#include "cpu_backend/moe/schedule/chunk.hpp"

namespace hostmoe::moe {

// A chunk with more routes is never cut by zones. Its experts would hardly fit the caches.
inline constexpr int kMostZonedRoutes = 64;

// What one worker reads of each expert's matrix: an even share of some rows, of which other workers read the rest.
struct ZoneShare {
  int partition;
  topology::RowRange rows;
  int share;
  int shares;
};

struct Zones {
  Outline outline;  // It serves only short chunks.

  // For each worker, this has a share of gate if there is one, then of up, then of down.
  std::vector<std::vector<ZoneShare>> shares;
};

// A zone belongs to one core if that keeps the workers' loads even, and otherwise to the workers under one L3.
Zones make_zones(const Outline& outline, std::span<const topology::Seat> seats);

}  // namespace hostmoe::moe
