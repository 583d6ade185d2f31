// A layer, or a Matrices, that is ready for calls. This is where the store, the schedule and the call are put together.
#pragma once

#include <span>
#include <string>

#include "cpu_backend/moe/call/computation.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/layout/decision.hpp"
#include "cpu_backend/moe/store/layer_weights.hpp"

namespace hostmoe::moe {

class LoadedLayer {
 public:
  // Both check the description, load the weights on the engine's workers, and make room in its workspace. They throw
  // Error, naming the cause. The second is for Matrices, whose name is only for counters and traces.
  LoadedLayer(Engine& engine, const Experts& experts, const LayerOptions& options);
  LoadedLayer(Engine& engine, const GivenProjection& projection, const LayerOptions& options,
              const std::string& name = {});
  LoadedLayer(const LoadedLayer&) = delete;
  LoadedLayer& operator=(const LoadedLayer&) = delete;

  [[nodiscard]] const LayerWeights& weights() const { return weights_; }
  [[nodiscard]] const Computation& computation() const { return computation_; }

  [[nodiscard]] int experts() const { return computation_.outline.experts; }
  [[nodiscard]] int hidden_size() const { return computation_.outline.inputs; }
  [[nodiscard]] int intermediate_size() const { return computation_.outline.first.rows; }

  // See Layer's functions of the same names.
  [[nodiscard]] Layout layout() const;
  [[nodiscard]] std::size_t extra_bytes() const;

  // Throws Error if a call could not take the batch. Without router weights, the output has a row for each slot.
  void check(const Batch& batch, bool has_router_weights = true) const;

  // See Layer's functions of the same names.
  void drop_experts(std::span<const int> dropped);
  void load_experts(Engine& engine, const Experts& source, std::span<const int> wanted);

  // See Layer's functions of the same names.
  void fetch(std::span<const int> wanted) const;
  void expect(std::span<const int> likely) const;

  // See Layer::unpack. It is not for Matrices.
  [[nodiscard]] Experts unpack(int expert) const;

 private:
  // These experts have been checked and mapped.
  LoadedLayer(const Experts& experts, Engine& engine, const LayerOptions& options);
  LoadedLayer(const Experts& experts, Engine& engine, const LayoutDecision& decision);
  LoadedLayer(Engine& engine, const LayoutDecision& decision, const std::string& name);
  void finish_loading(Engine& engine, const LayoutDecision& decision, const std::string& name);
  void plan_workspace(Engine& engine);

  // Throws Error for an id that a batch may not have. `is_expert` is false for one that marks an unused slot.
  void check_ids(std::span<const int> ids) const;
  [[nodiscard]] bool is_expert(int id) const { return id != -1 && id != experts(); }

  // Throws Error if so many more bytes of weights do not fit. Otherwise the workspaces shrink to fit beside them.
  void share_free_memory(Engine& engine, std::size_t new_weights) const;

  LayerWeights weights_;
  Computation computation_;
  LayerOptions reloading_;  // These are those of the options that matter to load_experts.
  std::shared_ptr<const void> ledger_entry_;
  std::size_t extra_expert_bytes_ = 0;
  std::optional<ahead::Target> target_;  // It comes last, so that the workers stop reading before anything is freed.
};

// What the schedule would know of the layer if it were loaded. Only the description's sizes and formats are read.
Outline outline_of(const Experts& experts, const LayerOptions& options, std::span<const topology::Partition> partitions,
                   std::size_t workspace_limit);

}  // namespace hostmoe::moe
