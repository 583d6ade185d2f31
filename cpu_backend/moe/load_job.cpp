#include "cpu_backend/moe/load_job.hpp"

#include <algorithm>

namespace hostmoe::moe {
namespace {

constexpr int kProjections = 3;

void pack_expert(const Projection& source, const PackedProjection& packed, int partition, int expert) {
  const std::size_t row_size = packed.source_rows > 0 ? row_bytes(source.format, packed.source_columns) : 0;
  const std::size_t stride = source.expert_stride != 0 ? source.expert_stride : row_size * packed.source_rows;
  const RowRange range = packed.rows[partition];
  const int end = std::min(range.first + range.count, packed.source_rows);
  for (int row = range.first; row < end; row += kernels::kPanelRows) {
    packed.format->pack_panel(source.data.data() + expert * stride + row * row_size,
                              std::min(kernels::kPanelRows, end - row), packed.source_columns,
                              packed.panel(partition, expert, row));
  }
}

}  // namespace

bool LoadJob::next_phase(runtime::Phase& phase) {
  if (started_) return false;
  started_ = true;
  // Here, and not before submission, because an earlier job may be using the workspace until now.
  engine_.workspace().reserve_for(layer_, engine_.pool().thread_slots());
  std::fill(phase.tiles.begin(), phase.tiles.end(), kProjections * layer_.experts);
  phase.local_only = true;  // where binding is refused, the first touch decides the node
  return true;
}

void LoadJob::run_tile(runtime::TileId tile) {
  const int expert = tile.index / kProjections;
  switch (tile.index % kProjections) {
    case 0: return pack_expert(source_.gate, layer_.gate, tile.partition, expert);
    case 1: return pack_expert(source_.up, layer_.up, tile.partition, expert);
    default: return pack_expert(source_.down, layer_.down, tile.partition, expert);
  }
}

}  // namespace hostmoe::moe
