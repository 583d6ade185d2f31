// Deals work on stored rows to the workers of the partition that holds them.
#pragma once

#include <span>

#include "topology/shares.hpp"

namespace hostmoe::moe {

// A tile of a phase that has a run for each worker.
class PartitionTile {
 public:
  static constexpr int kRunLength = 64;  // That is more than there usually are bands for a worker.

  PartitionTile(std::span<const topology::Partition> partitions, int index) : index_(index) {
    for (; index_ >= partitions[partition_].workers * kRunLength; ++partition_)
      index_ -= partitions[partition_].workers * kRunLength;
    tiles_ = partitions[partition_].workers * kRunLength;
  }

  [[nodiscard]] int partition() const { return partition_; }

  // Calls `visit` with the numbers of the tile's share of the partition's so many bands.
  template <class Visit>
  void for_each_band(int bands, Visit visit) const {
    const int end = topology::share_start(index_ + 1, tiles_, bands);
    for (int band = topology::share_start(index_, tiles_, bands); band < end; ++band) visit(band);
  }

 private:
  int partition_ = 0;
  int index_;
  int tiles_ = 0;
};

}  // namespace hostmoe::moe
