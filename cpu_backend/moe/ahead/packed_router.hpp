// A layer's router, rounded to 4 bits. That costs half a point of recall, and leaves a quarter of bf16's bytes to read.
#pragma once

#include <span>
#include <vector>

#include "base/rounding.hpp"
#include "cpu_backend/moe/ahead/expectation.hpp"
#include "kernels/contract.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe::ahead {

class PackedRouter {
 public:
  // The experts must have been validated, and have a router. `expert_map` is the load's, and has been applied to them.
  PackedRouter(const kernels::KernelTable& table, const Experts& experts, std::span<const int> expert_map);

  [[nodiscard]] int panels() const { return divide_up(rows_, kernels::kPanelRows); }

  // The encoding in which every router wants the hidden states.
  static const kernels::InputCodec& input(const kernels::KernelTable& table);

  // Scores one panel's experts for the tokens of a short chunk. Threads may score different panels at once.
  void score(int panel, std::span<const void* const> tokens);

  // Once all panels are scored, lists the layer's experts that any token picks. Those that rank high with several come
  // first.
  [[nodiscard]] Expectation pick(int tokens, int top_k);

 private:
  static constexpr int kElsewhere = -1;

  kernels::MultiplyKernel multiply_;
  int rows_;
  int columns_;
  std::size_t panel_bytes_;
  topology::Pages weights_;
  std::vector<float> scales_;
  std::vector<float> bias_;
  std::vector<float> score_bias_;
  std::vector<int> expert_of_row_;  // It has kElsewhere for the rows that are none of the layer's experts.

  std::vector<float> scores_;  // This is [token][row].
  std::vector<int> votes_;
  std::vector<int> order_;
};

}  // namespace hostmoe::moe::ahead
