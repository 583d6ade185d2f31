// All the memory that a call needs. Jobs run one at a time, so one workspace serves every layer; it grows only when a
// layer is loaded.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "cpu_backend/moe/activations.hpp"
#include "cpu_backend/moe/hand_over.hpp"
#include "cpu_backend/moe/routing_plan.hpp"
#include "kernels/onednn/onednn_tile.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

// What one thread needs inside a tile.
struct alignas(4096) TileScratch {
  std::array<float, std::size_t{kernels::kMaxTileTokens} * kernels::kTileStride> sums;
  std::array<float, std::size_t{kernels::kMaxTileTokens} * kernels::kTileStride> up_sums;
  std::array<float, std::size_t{kMaxChunkTokens} * kernels::kMaxTileRows> outputs;
};

class Workspace {
 public:
  void reserve_for(const PackedLayer& layer, const kernels::KernelTable& table, int thread_slots);

  [[nodiscard]] RoutingPlan& plan() { return plan_; }
  [[nodiscard]] HandOver& hand_over() { return hand_over_; }

  // A row for each token of the chunk, in one of the layer's hidden_codecs.
  [[nodiscard]] ActivationRows inputs(const PackedLayer& layer, const kernels::InputCodec& codec) const;

  // A row for each route, in the encoding that down wants for a group of that size.
  [[nodiscard]] ActivationRows intermediates(const PackedLayer& layer, int group_tokens) const;

  [[nodiscard]] TileScratch& scratch(int thread) const {
    return reinterpret_cast<TileScratch*>(scratch_.data())[thread];
  }

  // For PackedProjection::ready_panel.
  [[nodiscard]] std::byte* panel_scratch(int thread) const { return panels_.data() + thread * panel_stride_; }

  // Null unless a layer that needs it has been loaded.
  [[nodiscard]] kernels::OneDnnTile* onednn(kernels::OneDnnKind kind) const;

  // May be read while jobs run.
  [[nodiscard]] std::size_t bytes() const { return bytes_.load(); }

 private:
  RoutingPlan plan_;
  HandOver hand_over_;
  std::array<topology::Pages, 4> inputs_;
  topology::Pages intermediates_;
  topology::Pages scratch_;
  topology::Pages panels_;
  std::size_t panel_stride_ = 0;
  std::vector<std::pair<kernels::OneDnnKind, std::unique_ptr<kernels::OneDnnTile>>> onednn_;
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace hostmoe::moe
