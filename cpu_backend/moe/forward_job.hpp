// The forward loop. Each chunk of a batch takes three phases, whatever the formats, the kernels or the token count:
//   prepare   group the tokens by expert, and encode the hidden states
//   gate_up   both projections for some rows of one expert, then the activation and its encoding
//   down      some output rows through every active expert, weighted and summed
#pragma once

#include <cstdint>

#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/packed_layer.hpp"
#include "cpu_backend/moe/tiling.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "hostmoe/batch.hpp"

namespace hostmoe::moe {

class ForwardJob final : public runtime::Job {
 public:
  // Throws Error for a malformed batch. `addend`, if given, is [tokens, hidden_size] and is added to the output.
  ForwardJob(Engine& engine, const PackedLayer& layer, const Batch& batch, SlotFilter filter = {},
             const float* addend = nullptr);

  bool next_phase(runtime::Phase& phase) override;
  void run_tile(runtime::TileId tile) override;

 private:
  enum class Step { start, prepare, gate_up, down };

  bool next_chunk();
  [[nodiscard]] int tile_count(int partition) const;
  [[nodiscard]] int tokens_per_prepare_tile() const;
  [[nodiscard]] RowTiling gate_up_tiling(int partition) const;
  [[nodiscard]] RowTiling down_tiling(int partition) const;

  void prepare(runtime::TileId tile) const;
  void encode_input(int token) const;
  void gate_up(runtime::TileId tile) const;
  void down(runtime::TileId tile) const;

  void multiply(const PackedProjection& projection, runtime::TileId tile, const RouteGroup& group, RowRange rows,
                float* sums, const std::byte* upcoming) const;
  void finish_products(const PackedProjection& projection, const RouteGroup& group, RowRange rows, float* sums) const;

  const kernels::KernelTable& kernels_;
  std::span<const topology::Partition> partitions_;
  Workspace& workspace_;
  const PackedLayer& layer_;
  Batch batch_;
  SlotFilter filter_;
  const float* addend_;
  Step step_ = Step::start;
  std::int64_t first_token_ = 0;
  int tokens_ = 0;  // in this chunk
};

}  // namespace hostmoe::moe
