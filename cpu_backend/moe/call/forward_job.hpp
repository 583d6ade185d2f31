// The forward loop. It takes each chunk of a batch through the computation's phases, whatever the formats, the layout
// and the kernels are.
#pragma once

#include <cstddef>
#include <optional>

#include "cpu_backend/moe/call/phases.hpp"

namespace hostmoe::moe {

class ForwardJob final : public runtime::Job {
 public:
  // The batch must have been validated, and the workspace must be that of its queue. Unless it is given a view, the job
  // sees the experts that the layer holds now. It runs once.
  ForwardJob(Workspace& workspace, const Computation& computation, const Batch& batch, CallOptions options = {},
             const Residency::View* view = nullptr);

  [[nodiscard]] const char* name() const override { return "call"; }
  [[nodiscard]] runtime::Trace::Subject subject() const override;
  [[nodiscard]] std::chrono::nanoseconds longest_tile() const override;
  bool next_phase(runtime::Phase& phase) override;
  void run_tile(runtime::TileId id) override;
  void on_end(const std::exception_ptr& error) noexcept override { end(*this, error); }

  // A job that wraps this one calls this from its own on_end, and passes itself.
  void end(const Job& queued, const std::exception_ptr& error) noexcept;

  // This is valid until the end.
  [[nodiscard]] const Residency::View& view() const { return *view_; }

  // The phase that next_phase has last described.
  [[nodiscard]] PhaseKind phase_kind() const { return cut_->kind(); }

 private:
  bool begin_next_chunk();
  bool begin_phase(PhaseKind kind, runtime::Phase& phase);
  [[nodiscard]] ahead::Target* target() const { return is_background() ? nullptr : call_.computation.target; }
  [[nodiscard]] Load load() const;
  void take_briefing();
  [[nodiscard]] const Outline& outline_for(PhaseKind kind) const;
  void check_files() const;
  void decide_paging();
  void decide_placing();

  Call call_;
  std::optional<Residency::View> view_;

  // These change with each phase, so they keep off the lines of the members above.
  alignas(kCacheLineBytes) std::size_t phases_begun_;  // This counts within the chunk.
  std::optional<Cut> cut_;
  std::uint64_t experts_read_ = 0;
  std::uint64_t routes_computed_ = 0;
};

}  // namespace hostmoe::moe
