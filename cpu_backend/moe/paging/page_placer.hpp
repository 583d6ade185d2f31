// Brings the rows of an in-place layer and the workers that read them onto the same NUMA node.
//
// Pages are moved only after a call has read them, since the kernel moves none that the process has not mapped in. So a
// load stays instant, and an expert that is never used costs nothing.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "sources/source.hpp"
#include "topology/shares.hpp"

namespace hostmoe::moe {

class PagePlacer {
 public:
  // One of the layer's projections.
  struct Rows {
    const sources::Source* source;
    std::vector<topology::RowRange> split;
    int row_unit;  // A partition's rows are a multiple of this.
  };

  // Tries whether the pages can be moved, on one of them. If so, the kernel will make no more huge pages of them.
  // Every partition must have a node.
  PagePlacer(std::vector<Rows> projections, std::span<const topology::Partition> partitions,
             std::span<const int> held_experts);

  // If the projection's pages cannot be moved, and the nodes hold other rows than its split gives them, this has the
  // rows that they do hold.
  [[nodiscard]] const std::optional<std::vector<topology::RowRange>>& held_split(int projection) const {
    return projections_[projection].held_split;
  }

  [[nodiscard]] bool is_placed(int expert) const { return placed_[expert].load(std::memory_order_relaxed); }

  // Moves each of the expert's rows to the node of its partition, unless that has been done.
  void place(int expert);

  // The expert has been read from disk again, to wherever the reading thread was.
  void forget(int expert) { placed_[expert].store(false, std::memory_order_relaxed); }

 private:
  struct Projection {
    Rows rows;
    bool is_movable = true;
    std::optional<std::vector<topology::RowRange>> held_split{};
  };

  void split_at_edges(const Rows& rows, int expert);
  void move(const Rows& rows, int expert);
  void deal_large_pages(const Rows& rows, int expert) const;
  [[nodiscard]] bool can_move(const std::byte* address) const;
  void examine(Projection& projection, std::span<const int> held_experts) const;

  // For each unit of rows, how many of the experts have it on each partition's node.
  using Census = std::vector<std::vector<int>>;
  [[nodiscard]] Census take_census(const Rows& rows, std::span<const int> experts) const;

  std::vector<int> nodes_;  // This has one for each partition.
  std::vector<Projection> projections_;
  std::vector<std::atomic<bool>> placed_;
  std::mutex splitting_;
};

}  // namespace hostmoe::moe
