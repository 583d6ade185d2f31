// The schedule of a whole call, worked out without running it. A real call makes the same cuts, one phase at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/moe/schedule/cut.hpp"

namespace hostmoe::moe {

// What some products ask of the machine.
struct Cost {
  double weights = 0;     // How many weights they read. A band that goes through several groups in a row counts once.
  double operations = 0;  // Multiplications and additions, each counted.
  double work = 0;        // Their time by the cost model: see work_of.

  Cost& operator+=(const Cost& other) {
    weights += other.weights;
    operations += other.operations;
    work += other.work;
    return *this;
  }
};

struct PlannedPhase {
  PhaseKind kind;
  int runs;
  int run_length;
  std::vector<Cost> dealt{};  // In a phase of products, this has the cost of each run.
};

// Lists the phases of every chunk, in order. The ids are [tokens, top_k], and one that names no expert is an unused
// slot.
std::vector<PlannedPhase> plan_call(const Outline& outline, std::span<const std::int32_t> expert_ids, int top_k);

}  // namespace hostmoe::moe
