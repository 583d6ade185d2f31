// Readies the backend for a layer: grows the workspace and packs the weights.
#pragma once

#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/packed_layer.hpp"
#include "cpu_backend/runtime/job.hpp"

namespace hostmoe::moe {

class LoadJob final : public runtime::Job {
 public:
  LoadJob(Engine& engine, const Experts& source, const PackedLayer& layer)
      : engine_(engine), source_(source), layer_(layer) {}

 private:
  bool next_phase(runtime::Phase& phase) override;
  void run_tile(runtime::TileId tile) override;

  Engine& engine_;
  const Experts& source_;
  const PackedLayer& layer_;
  bool started_ = false;
};

}  // namespace hostmoe::moe
