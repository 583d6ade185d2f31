// The forward loop. Each chunk of a batch takes the same phases, whatever the formats or the kernels:
//   count     the routes of each expert, if there are too many for one tile of the next phase
//   prepare   group the tokens by expert, and encode the hidden states
//   gate_up   both projections for some rows of one expert, then the activation and its encoding
//   down      some output rows through every active expert, weighted and summed
// A layer that is a product alone stores what gate_up has multiplied, and ends there.
#pragma once

#include <cstdint>

#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/packed_layer.hpp"
#include "cpu_backend/moe/products.hpp"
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

  // For the benchmark: the current phase, and how many weights one of its tiles reads.
  enum class Step { count, prepare, gate_up, down, start };
  [[nodiscard]] Step step() const { return step_; }
  [[nodiscard]] std::int64_t tile_weights(runtime::TileId tile) const;

 private:
  bool next_chunk();
  void cut_gate_up();
  void cut_down();
  [[nodiscard]] int slices() const;
  [[nodiscard]] int tile_count(int partition) const;
  [[nodiscard]] int tokens_per_prepare_tile() const;
  [[nodiscard]] Tiling tiling(int partition) const;
  [[nodiscard]] const PackedProjection& first_projection(int part) const;
  [[nodiscard]] std::span<const RouteGroup> groups_of(int part) const;
  [[nodiscard]] const std::byte* upcoming(runtime::TileId tile) const;

  void prepare(int tile) const;
  void clear_unused_products(int block) const;
  void encode_input(int token) const;
  void gate_up(runtime::TileId tile) const;
  void store_products(const RouteGroup& group, RowRange rows, const float* sums) const;
  void down(runtime::TileId tile) const;
  void add_to_outputs(const RouteGroup& group, int rows, TileScratch& scratch) const;
  void write_outputs(RowRange rows, TileScratch& scratch) const;

  const kernels::KernelTable& kernels_;
  std::span<const topology::Partition> partitions_;
  int workers_;
  Workspace& workspace_;
  const PackedLayer& layer_;
  Products products_;
  Batch batch_;
  SlotFilter filter_;
  const float* addend_;
  Step step_ = Step::start;
  std::int64_t first_token_ = 0;
  int tokens_ = 0;       // in this chunk
  int parts_ = 1;        // of a tile in this phase
  int part_groups_ = 0;  // in a part of down
};

}  // namespace hostmoe::moe
