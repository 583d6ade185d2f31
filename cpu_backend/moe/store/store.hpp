// A store holds one projection of all of a layer's experts. It is all that a call knows of how weights are held.
#pragma once

#include <cstddef>
#include <optional>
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
// experts that a view of the layer's Residency holds.
class Store {
 public:
  explicit Store(StoredShape stored_shape) : shape(std::move(stored_shape)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  // This is 0 if `read` needs no scratch memory. Otherwise it should be asked for at least so many panels at once.
  [[nodiscard]] virtual int least_built_panels() const = 0;

  // Returns consecutive panels of one partition, packed. A store that builds them does so in `scratch`. Meanwhile it
  // prefetches from `upcoming`, which it moves to where the kernel should go on.
  [[nodiscard]] virtual const std::byte* read(PanelId first, int panels, std::byte* scratch,
                                              const std::byte*& upcoming) const = 0;

  // Returns the same panels as rows of whole blocks that lie end to end, if that is how they are held, or else null.
  [[nodiscard]] virtual const std::byte* unpacked_rows(PanelId /*first*/, int /*panels*/) const { return nullptr; }

  // If a panel's codes are held in rows, apart from their scales, this packs only the scales and returns the codes.
  [[nodiscard]] virtual std::optional<kernels::LooseRows> read_scales(PanelId /*panel*/, std::byte* /*scratch*/) const {
    return {};
  }

  // The memory that `read` will touch first, for prefetching.
  [[nodiscard]] virtual const std::byte* address(PanelId panel) const = 0;

  const StoredShape shape;
};

}  // namespace hostmoe::moe
