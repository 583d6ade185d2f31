#include "cpu_backend/moe/workspace.hpp"

#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {
namespace {

void grow(topology::Pages& pages, std::size_t bytes) {
  if (pages.size() < bytes) pages = topology::Pages(bytes);
}

std::size_t input_row_bytes(const PackedProjection& projection) {
  return ActivationRows::row_stride(projection.input, projection.columns);
}

}  // namespace

void Workspace::reserve_for(const PackedLayer& layer, int thread_slots) {
  plan_.reserve(layer.experts);
  grow(scratch_, thread_slots * sizeof(TileScratch));
  for (const PackedProjection* projection : layer.projections()) {
    if (projection == &layer.down) {
      grow(intermediates_, kMaxChunkRoutes * input_row_bytes(*projection));
    } else {
      grow(inputs_[static_cast<int>(projection->input)], kMaxChunkTokens * input_row_bytes(*projection));
    }
    grow(panels_, thread_slots * projection->scratch_bytes());
    panel_stride_ = std::max(panel_stride_, projection->scratch_bytes());
    if (!onednn_ && projection->onednn_from_tokens <= kernels::kMaxTileTokens) {
      onednn_ = std::make_unique<kernels::OneDnnTile>(thread_slots);
    }
  }
  bytes_.store(plan_.bytes() + inputs_[0].size() + inputs_[1].size() + intermediates_.size() + scratch_.size() +
               panels_.size() + (onednn_ ? onednn_->buffer_bytes() : 0));
}

}  // namespace hostmoe::moe
