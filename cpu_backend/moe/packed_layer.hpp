// One layer's weights as the tiles read them, split by output rows across the partitions.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "cpu_backend/moe/activations.hpp"
#include "cpu_backend/moe/residency.hpp"
#include "hostmoe/layer.hpp"
#include "hostmoe/weights.hpp"
#include "kernels/onednn/onednn_tile.hpp"
#include "kernels/row_source.hpp"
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
  const Residency* residency = nullptr;
  const kernels::FormatInfo* format = nullptr;
  int source_rows = 0;
  int source_columns = 0;
  int columns = 0;  // padded to whole blocks
  std::size_t panel_bytes = 0;
  std::vector<RowRange> rows;      // for each partition; rows past source_rows are zero
  std::vector<std::byte*> panels;  // for each partition: [held expert][its rows / kPanelRows]

  // Once loaded, only in place: then there are no panels, and each is packed when it is used.
  std::shared_ptr<const kernels::RowSource> source;

  // Holds the panels, if they are not the layer's own.
  std::shared_ptr<const void> lender;

  std::vector<float> scales;      // for each expert, or empty
  std::vector<float> row_scales;  // [expert][padded_rows()], or empty
  std::vector<float> bias;        // likewise

  kernels::PackKernel pack = nullptr;
  kernels::WidenKernel widen = nullptr;  // for a codebook format, whose wide form the rest are for
  kernels::Multiplier tile{};
  kernels::ExpandKernel expand = nullptr;

  // Tiles with at least that many tokens go to oneDNN, in an encoding of its own.
  kernels::OneDnnKind onednn;
  int onednn_from_tokens = std::numeric_limits<int>::max();
  const kernels::InputCodec* onednn_input = nullptr;  // null if none do

  [[nodiscard]] bool goes_to_onednn(int tokens) const { return tokens >= onednn_from_tokens; }
  [[nodiscard]] const kernels::InputCodec& input(int tokens) const {
    return goes_to_onednn(tokens) ? *onednn_input : *tile.input;
  }

  [[nodiscard]] std::size_t padded_rows() const { return rows.back().first + rows.back().count; }

  // A row's place in row_scales or bias; null if there are none.
  [[nodiscard]] const float* at(const std::vector<float>& values, int expert, int row) const {
    return values.empty() ? nullptr : &values[expert * padded_rows() + row];
  }

  [[nodiscard]] std::size_t expert_bytes(int partition) const {
    return panel_bytes * (rows[partition].count / kernels::kPanelRows);
  }

  [[nodiscard]] std::byte* panel(int partition, int expert, int row) const {
    return panels[partition] + residency->place(expert) * expert_bytes(partition) +
           panel_bytes * ((row - rows[partition].first) / kernels::kPanelRows);
  }

  [[nodiscard]] int partition_of(int row) const;

  // In the blocks of `format`.
  void copy_row(int expert, int row, std::byte* out) const;

  // Where reading those rows begins, for prefetching.
  [[nodiscard]] const std::byte* address(int partition, int expert, int row) const {
    return source ? source->address(expert, std::min(row, source_rows - 1)) : panel(partition, expert, row);
  }

  // Whether the tiles can read the panels as they are.
  [[nodiscard]] bool is_ready() const { return !source && widen == nullptr; }

  // If not: one panel as they read it, made in `scratch`.
  [[nodiscard]] const std::byte* ready_panel(int partition, int expert, int row, std::byte* scratch,
                                             const std::byte* upcoming) const;
  [[nodiscard]] std::size_t scratch_bytes() const;
};

struct PackedLayer {
  // Checks the description, then packs it on the engine's workers. Throws Error, naming the cause.
  PackedLayer(Engine& engine, const Experts& source, const LayerOptions& options);
  PackedLayer(const PackedLayer&) = delete;
  PackedLayer& operator=(const PackedLayer&) = delete;

  // Likewise, a layer that has only `up`, and whose calls end with that product.
  static std::unique_ptr<const PackedLayer> product(Engine& engine, const Projection& source, int count, int outputs,
                                                    int inputs, const LayerOptions& options);
  [[nodiscard]] bool is_product() const { return down.rows.empty(); }

  // Those that have rows.
  [[nodiscard]] std::vector<const PackedProjection*> projections() const;

  [[nodiscard]] std::size_t bytes() const;

  int experts;
  int hidden_size;
  int intermediate_size;
  Activation activation;  // its limit is a real one, or infinite
  bool router_weight_on_input;
  Residency residency;
  PackedProjection gate;  // unset, unless the activation is gated
  PackedProjection up;
  PackedProjection down;
  std::vector<const kernels::InputCodec*>
      hidden_codecs;                         // each encoding in which gate or up may want the hidden states
  std::vector<topology::Pages> memory;       // for each partition
  std::shared_ptr<const void> source_owner;  // in place

 private:
  // Once checked and mapped.
  PackedLayer(const Experts& source, Engine& engine, const LayerOptions& options, bool has_down);
  void allocate(Engine& engine);
};

}  // namespace hostmoe::moe
