// Cuts a partition's rows into tiles. The cut decides who computes a row, never its value.
#pragma once

#include <algorithm>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/packed_layer.hpp"
#include "kernels/tile.hpp"

namespace hostmoe::moe {

class RowTiling {
 public:
  // `repeats` is how often the phase goes over these rows. Tiles are as tall as leaves every worker its share.
  RowTiling(RowRange rows, int unit, int repeats, int workers) : rows_(rows) {
    // A phase ends with workers idle for half a tile on average: about 6% of it at this count.
    constexpr int kTilesPerWorker = 8;
    const int wanted = divide_up(kTilesPerWorker * workers, std::max(repeats, 1));
    height_ = std::clamp(rows.count / wanted / unit * unit, unit, kernels::kMaxTileRows);
  }

  [[nodiscard]] int count() const { return divide_up(rows_.count, height_); }

  [[nodiscard]] RowRange operator[](int index) const {
    return {rows_.first + index * height_, std::min(height_, rows_.count - index * height_)};
  }

 private:
  RowRange rows_;
  int height_;
};

}  // namespace hostmoe::moe
