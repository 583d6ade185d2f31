// A store is the packed copy of one projection of all of a layer's experts. Each matrix is split by rows among the
// partitions, and each partition's panels lie on its own NUMA node.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "base/rounding.hpp"
#include "cpu_backend/moe/store/residency.hpp"
#include "kernels/planes/encodings.hpp"
#include "topology/shares.hpp"

namespace hostmoe {
namespace moe {

// What is true of every expert's matrix as the layer holds it, whether in a store or in place.
struct StoredShape {
  const kernels::FormatInfo* format;  // It differs from the source's if the weights were widened or quantized.
  int rows;
  int columns;

  // The rows of each partition. They come in whole panels, and those beyond `rows` are zeros.
  std::vector<topology::RowRange> split;

  [[nodiscard]] int padded_rows() const { return split.back().end(); }
  [[nodiscard]] int padded_columns() const { return format->packed_columns(columns); }
  [[nodiscard]] std::size_t panel_bytes() const { return format->panel_bytes(columns); }

  // The bytes that one expert takes in a partition, rounded so that what follows starts a cache line.
  [[nodiscard]] std::size_t expert_bytes(int partition) const {
    return round_up(panel_bytes() * (split[partition].count / kernels::kPanelRows), kCacheLineBytes);
  }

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

  [[nodiscard]] PanelId after(int panels) const { return {partition, expert, row + panels * kernels::kPanelRows}; }
};

}  // namespace moe

// It owns neither its memory nor the residency. Matrices hand their store to layers through a pointer that keeps both
// alive.
struct detail::Store {
  // Where the store's rows are in one partition.
  struct Room {
    std::byte* first;    // This is for the expert in the residency's first place.
    std::size_t stride;  // The other projections lie in between.
  };

  moe::StoredShape shape;
  Format nominal_format;  // Users are told this one.

  // These say how the source had each expert's matrix, for exporting it. They are empty if it had no planes, or if
  // its format was changed.
  std::vector<kernels::Encoding> encodings;

  // This is the StoreHost::identity of the backend whose partitions the split follows. No other can use the store.
  std::shared_ptr<const void> backend;

  const moe::Residency& residency;
  std::vector<Room> rooms;
  std::size_t panel_bytes = shape.panel_bytes();

  // The panels of one expert in one partition follow each other. Only an expert that a view holds may be asked for.
  [[nodiscard]] std::byte* locate(moe::PanelId panel) const {
    const Room& room = rooms[panel.partition];
    const std::size_t panels_before = (panel.row - shape.split[panel.partition].first) / kernels::kPanelRows;
    return room.first + residency.place(panel.expert) * room.stride + panels_before * panel_bytes;
  }

  // The format in which the weights are given back. It is the shape's, or the one from which they were widened.
  [[nodiscard]] const kernels::FormatInfo& narrow_format() const {
    const kernels::FormatInfo& nominal = kernels::format_info(nominal_format);
    return &nominal.wide() == shape.format ? nominal : *shape.format;
  }

  // Returns an expert's rows in the blocks of that format.
  [[nodiscard]] std::vector<std::byte> unpack(int expert) const {
    const kernels::FormatInfo& format = narrow_format();
    const std::size_t row_size = format.row_bytes(shape.columns);
    std::vector<std::byte> rows(row_size * shape.rows);
    std::vector<std::byte> narrowed(&format != shape.format ? format.panel_bytes(shape.columns) : 0);
    for (int first = 0; first < shape.rows; first += kernels::kPanelRows) {
      const std::byte* panel = locate({shape.partition_of(first), expert, first});
      if (!narrowed.empty()) {
        format.narrow_blocks(panel, shape.columns / format.block_columns, narrowed.data());
        panel = narrowed.data();
      }
      for (int row = first; row < std::min(first + kernels::kPanelRows, shape.rows); ++row)
        format.unpack_row(panel, row - first, shape.columns, &rows[row * row_size]);
    }
    return rows;
  }
};

namespace moe {
using detail::Store;
}

}  // namespace hostmoe
