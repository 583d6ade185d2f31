// The schedule of a whole call, worked out without running it. A real call makes the same cuts, one phase at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/moe/schedule/cut.hpp"

namespace hostmoe::moe {

struct PlannedPhase {
  PhaseKind kind;
  std::vector<int> tiles;   // This has a count for each partition.
  std::vector<Cost> dealt;  // This has, for each worker, the cost of the tiles that it is dealt.
};

// Lists the phases of every chunk, in order. The ids are [tokens, top_k], and one that names no expert is an unused
// slot.
std::vector<PlannedPhase> plan_call(const Outline& outline, std::span<const std::int32_t> expert_ids, int top_k);

}  // namespace hostmoe::moe
