// Cuts a phase's work into tiles. The cut decides who computes a row, never its value.
#pragma once

#include <algorithm>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/packed_layer.hpp"
#include "kernels/tile.hpp"

namespace hostmoe::moe {

// A phase ends with workers idle for half a tile on average: about 6% of it at this count.
inline constexpr int kTilesPerWorker = 8;

// One partition's tiles. The phase goes over its rows `repeats` times, and each run of rows may come in several parts.
class Tiling {
 public:
  struct Tile {
    int repeat;
    RowRange rows;
    int part;
  };

  // Tiles are as tall as leaves every worker its share. Those in parts are one unit tall.
  Tiling(RowRange rows, int unit, int repeats, int parts, int workers) : rows_(rows), repeats_(repeats), parts_(parts) {
    const int wanted = divide_up(kTilesPerWorker * workers, std::max(repeats, 1));
    height_ = parts > 1 ? unit : std::clamp(rows.count / wanted / unit * unit, unit, kernels::kMaxTileRows);
    runs_ = divide_up(rows.count, height_);
  }

  [[nodiscard]] int count() const { return repeats_ * runs_ * parts_; }

  [[nodiscard]] Tile operator[](int index) const {
    const int first = index / parts_ % runs_ * height_;
    return {index / parts_ / runs_, {rows_.first + first, std::min(height_, rows_.count - first)}, index % parts_};
  }

 private:
  RowRange rows_;
  int repeats_;
  int parts_;
  int height_;
  int runs_;
};

}  // namespace hostmoe::moe
