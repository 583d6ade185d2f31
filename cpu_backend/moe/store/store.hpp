// A store holds one projection of all of a layer's experts. It is all that a call knows of how weights are held.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/registry.hpp"
#include "topology/shares.hpp"

namespace hostmoe::moe {

// What is true of every expert's matrix in a store.
struct StoredShape {
  const kernels::FormatInfo* format;  // It differs from the source's if the weights were widened or quantized.
  int rows;
  int columns;

  // The rows of each partition. They come in whole panels, and those beyond `rows` are zeros.
  std::vector<topology::RowRange> split;

  [[nodiscard]] int padded_rows() const { return split.back().end(); }
  [[nodiscard]] int padded_columns() const { return format->packed_columns(columns); }
  [[nodiscard]] std::size_t panel_bytes() const { return format->panel_bytes(columns); }

  [[nodiscard]] int partition_of(int row) const {
    int partition = 0;
    while (row >= split[partition].end()) ++partition;
    return partition;
  }
};

// The panel that holds a row of an expert. The partition must be the one that has that row.
struct PanelId {
  int partition;
  int expert;
  int row;
};

// Any number of threads may use a store at once, and none of its functions allocates. They may be asked only for
// experts that the layer's Residency holds.
class Store {
 public:
  explicit Store(StoredShape stored_shape) : shape(std::move(stored_shape)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  // The memory that each thread must lend to `read`.
  [[nodiscard]] virtual std::size_t scratch_bytes() const = 0;

  // Returns the panel, packed. A store that needs no scratch memory has the partition's later panels of that expert
  // right behind it. Any other builds this one panel in `scratch`, and meanwhile prefetches from `upcoming`.
  [[nodiscard]] virtual const std::byte* read(PanelId panel, std::byte* scratch, const std::byte* upcoming) const = 0;

  // The memory that `read` will touch first, for prefetching.
  [[nodiscard]] virtual const std::byte* address(PanelId panel) const = 0;

  // Writes one row as a file would have it, in the blocks of the shape's format.
  virtual void copy_row(int expert, int row, std::byte* out) const = 0;

  const StoredShape shape;
};

}  // namespace hostmoe::moe
