// What the tiles of each phase do. Every function here runs on many threads at once.
#pragma once

#include "cpu_backend/moe/call/computation.hpp"
#include "cpu_backend/moe/call/workspace.hpp"
#include "cpu_backend/moe/schedule/cut.hpp"
#include "cpu_backend/runtime/job.hpp"
#include "hostmoe/batch.hpp"

namespace hostmoe::moe {

// The state of one call. It changes only between phases.
struct Call {
  const Computation& computation;
  const kernels::KernelTable& kernels;
  Workspace& workspace;
  Batch batch;
  const float* addend;  // If this is not null, it is [tokens, hidden_size] and is added to the output.
  Chunk chunk;
};

void run_count_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_prepare_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_gate_up_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_multiply_tile(const Call& call, const Cut& cut, runtime::TileId id);
void run_down_tile(const Call& call, const Cut& cut, runtime::TileId id);

}  // namespace hostmoe::moe
