// Settles how one load holds its weights. It works out what is known of the model and the memory, and asks the plan.
#pragma once

#include <memory>
#include <vector>

#include "cpu_backend/moe/layout/plan.hpp"
#include "cpu_backend/moe/store/holding.hpp"

namespace hostmoe::moe {

struct LayoutDecision {
  std::vector<GivenProjection> projections;  // They say which are widened.
  LayerOptions options;                      // Its layout is not the automatic one.

  // The layer keeps this, so that later loads know of it.
  std::shared_ptr<const void> ledger_entry{};
};

// The descriptions must have been validated. Throws Error if the weights must be copied and do not fit.
LayoutDecision decide_layout(std::vector<GivenProjection> projections, const LayerOptions& options,
                             const LayoutAdvice& advice);

// Even arrays that have an owner may be refilled after the load, so only a checkpoint's weights are safe in place.
bool is_from_checkpoint(std::span<const GivenProjection> projections);

// Whether the load will stay in place, rather than fail, if the memory is short.
bool can_do_without_copy(std::span<const GivenProjection> projections, const LayerOptions& options);

}  // namespace hostmoe::moe
