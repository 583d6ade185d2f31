#include "cpu_backend/moe/workspace.hpp"

#include <algorithm>

#include "cpu_backend/moe/packed_layer.hpp"

namespace hostmoe::moe {
namespace {

void grow(topology::Pages& pages, std::size_t bytes) {
  if (pages.size() < bytes) pages = topology::Pages(bytes);
}

std::size_t intermediate_stride(const PackedProjection& down) {
  return std::max(ActivationRows::row_stride(down.input(1), down.columns),
                  ActivationRows::row_stride(down.input(kernels::kMaxTileTokens), down.columns));
}

}  // namespace

void Workspace::reserve_for(const PackedLayer& layer, const kernels::KernelTable& table, int thread_slots) {
  plan_.reserve(layer.experts);
  hand_over_.reserve(thread_slots - 1);
  grow(scratch_, thread_slots * sizeof(TileScratch));
  for (std::size_t i = 0; i < layer.hidden_codecs.size(); ++i) {
    grow(inputs_.at(i),
         most_chunk_tokens(layer.is_product()) * ActivationRows::row_stride(*layer.hidden_codecs[i], layer.up.columns));
  }
  if (!layer.is_product()) grow(intermediates_, kMaxChunkRoutes * intermediate_stride(layer.down));
  for (const PackedProjection* projection : layer.projections()) {
    grow(panels_, thread_slots * projection->scratch_bytes());
    panel_stride_ = std::max(panel_stride_, projection->scratch_bytes());
    if (const kernels::OneDnnKind kind = projection->onednn;
        projection->onednn_input != nullptr && onednn(kind) == nullptr) {
      onednn_.emplace_back(kind, kernels::make_onednn_tile(table, kind, thread_slots));
    }
  }
  std::size_t bytes = plan_.bytes() + hand_over_.bytes() + intermediates_.size() + scratch_.size() + panels_.size();
  for (const topology::Pages& pages : inputs_) bytes += pages.size();
  for (const auto& [kind, tile] : onednn_) bytes += tile->buffer_bytes();
  bytes_.store(bytes);
}

ActivationRows Workspace::inputs(const PackedLayer& layer, const kernels::InputCodec& codec) const {
  const auto index = std::ranges::find(layer.hidden_codecs, &codec) - layer.hidden_codecs.begin();
  return {inputs_[index].data(), codec, ActivationRows::row_stride(codec, layer.up.columns)};
}

ActivationRows Workspace::intermediates(const PackedLayer& layer, int group_tokens) const {
  return {intermediates_.data(), layer.down.input(group_tokens), intermediate_stride(layer.down)};
}

kernels::OneDnnTile* Workspace::onednn(kernels::OneDnnKind kind) const {
  for (const auto& [built_for, tile] : onednn_) {
    if (built_for == kind) return tile.get();
  }
  return nullptr;
}

}  // namespace hostmoe::moe
