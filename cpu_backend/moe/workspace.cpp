#include "cpu_backend/moe/workspace.hpp"

#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {
namespace {

void grow(topology::Pages& pages, std::size_t bytes) {
  if (pages.size() < bytes) pages = topology::Pages(bytes);
}

std::size_t inputs_index(const PackedLayer& layer, const PackedProjection& projection) {
  if (&projection == &layer.down) return 1;
  return &projection == &layer.gate && layer.gate_has_own_inputs() ? 2 : 0;
}

}  // namespace

void Workspace::reserve_for(const PackedLayer& layer, const kernels::KernelTable& table, int thread_slots) {
  plan_.reserve(layer.experts);
  grow(scratch_, thread_slots * sizeof(TileScratch));
  for (const PackedProjection* projection : layer.projections()) {
    grow(inputs_[inputs_index(layer, *projection)],
         (projection == &layer.down ? kMaxChunkRoutes : kMaxChunkTokens) *
             ActivationRows::row_stride(*projection->tile.input, projection->columns));
    grow(panels_, thread_slots * projection->scratch_bytes());
    panel_stride_ = std::max(panel_stride_, projection->scratch_bytes());
    if (const kernels::OneDnnKind kind = projection->onednn;
        projection->onednn_from_tokens && onednn(kind) == nullptr) {
      onednn_.emplace_back(kind, kernels::make_onednn_tile(table, kind, thread_slots));
    }
  }
  std::size_t bytes = plan_.bytes() + scratch_.size() + panels_.size();
  for (const topology::Pages& pages : inputs_) bytes += pages.size();
  for (const auto& [kind, tile] : onednn_) bytes += tile->buffer_bytes();
  bytes_.store(bytes);
}

ActivationRows Workspace::inputs(const PackedLayer& layer, const PackedProjection& projection) const {
  return {inputs_[inputs_index(layer, projection)].data(), *projection.tile.input, projection.columns};
}

kernels::OneDnnTile* Workspace::onednn(kernels::OneDnnKind kind) const {
  for (const auto& [built_for, tile] : onednn_) {
    if (built_for == kind) return tile.get();
  }
  return nullptr;
}

}  // namespace hostmoe::moe
