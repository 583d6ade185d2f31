// The forward loop. It takes each chunk of a batch through the computation's phases, whatever the formats, the stores
// and the kernels are.
#pragma once

#include <cstddef>
#include <optional>

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {

class ForwardJob final : public runtime::Job {
 public:
  // The batch must have been validated, and the workspace reserved for the computation.
  ForwardJob(Workspace& workspace, const Computation& computation, const Batch& batch, SlotFilter filter = {},
             const float* addend = nullptr);

  bool next_phase(runtime::Phase& phase) override;
  void run_tile(runtime::TileId id) override;

  // The phase that next_phase has last described.
  [[nodiscard]] PhaseKind phase_kind() const { return cut_->kind(); }

 private:
  bool begin_next_chunk();
  bool begin_phase(PhaseKind kind, runtime::Phase& phase);
  void decide_paging();
  void decide_placing();
  void run_phase_tile(runtime::TileId id);

  Call call_;
  SlotFilter filter_;

  // These change with each phase, so they keep off the lines of the members above.
  alignas(kCacheLineBytes) std::size_t phases_begun_;  // This counts within the chunk.
  std::optional<Cut> cut_;
};

}  // namespace hostmoe::moe
