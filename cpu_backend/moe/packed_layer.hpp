// One layer's weights as the tiles read them, split by output rows across the partitions.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cpu_backend/moe/activations.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/weights.hpp"
#include "kernels/registry.hpp"
#include "topology/pages.hpp"
#include "topology/placement.hpp"

namespace hostmoe::moe {

class Engine;

struct RowRange {
  int first = 0;
  int count = 0;
};

// Shares out `rows`, rounded up to whole units, in proportion to the partitions' workers.
std::vector<RowRange> split_rows(int rows, int unit, std::span<const topology::Partition> partitions);

struct PackedProjection {
  const kernels::FormatInfo* format = nullptr;
  int source_rows = 0;
  int source_columns = 0;
  int columns = 0;  // padded to whole blocks
  std::size_t panel_bytes = 0;
  std::vector<RowRange> rows;      // for each partition; rows past source_rows are zero
  std::vector<std::byte*> panels;  // for each partition: [expert][its rows / kPanelRows]

  std::vector<float> scales;  // for each expert, or empty
  std::vector<float> bias;    // [expert][padded_rows()], or empty

  Encoding input = Encoding::floats;
  kernels::TileKernel multiply = nullptr;
  kernels::ExpandKernel expand = nullptr;
  int onednn_from_tokens = 0;  // tiles with at least this many tokens go to oneDNN

  [[nodiscard]] std::size_t padded_rows() const { return rows.back().first + rows.back().count; }

  [[nodiscard]] std::size_t expert_bytes(int partition) const {
    return panel_bytes * (rows[partition].count / kernels::kPanelRows);
  }

  [[nodiscard]] std::byte* panel(int partition, int expert, int row) const {
    return panels[partition] + expert * expert_bytes(partition) +
           panel_bytes * ((row - rows[partition].first) / kernels::kPanelRows);
  }
};

struct PackedLayer {
  // Checks the description, then packs it on the engine's workers. Throws Error, naming the cause.
  PackedLayer(Engine& engine, const Experts& source, const LayerOptions& options);

  [[nodiscard]] std::size_t bytes() const;

  int experts;
  int hidden_size;
  int intermediate_size;
  Activation activation;  // its limit is a real one, or infinite
  bool router_weight_on_input;
  PackedProjection gate;  // without rows, unless the activation is gated
  PackedProjection up;
  PackedProjection down;
  std::vector<topology::Pages> memory;  // for each partition
};

}  // namespace hostmoe::moe
