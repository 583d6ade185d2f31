// Layers with routers whose picks a test can choose: expert e's score is column e of the hidden state.
#pragma once

#include "tests/support/common.hpp"

namespace hostmoe::test {

// Its workers spin for as long as a test takes, and never turn looking ahead off.
inline BackendOptions always_looking_ahead(BackendOptions options = {}) {
  if (options.threads == 0 && options.topology.empty()) options.threads = 2;
  options.spin_budget = std::chrono::minutes(1);
  options.look_ahead = true;
  return options;
}

inline std::vector<float> identity_router(Shape shape) {
  std::vector<float> weights(std::size_t{1} * shape.experts * shape.hidden);
  for (std::size_t expert = 0; std::cmp_less(expert, shape.experts); ++expert)
    weights[expert * shape.hidden + expert] = 1;
  return weights;
}

inline Experts with_router(Experts experts, const std::vector<float>& weights) {
  experts.router.count = static_cast<int>(weights.size()) / experts.hidden_size;
  experts.router.weights.data = std::as_bytes(std::span(weights));
  return experts;
}

// Gives the hidden states for which that router picks each token's experts, its first slot's most clearly.
inline void make_states_pick_ids(Workload& work) {
  for (std::size_t token = 0; std::cmp_less(token, work.tokens); ++token) {
    float* state = &work.hidden_states[token * work.shape.hidden];
    std::fill_n(state, work.shape.experts, -8.0F);
    for (int slot = 0; slot < work.shape.top_k; ++slot)
      state[work.expert_ids[token * work.shape.top_k + slot]] = static_cast<float>(16 - slot);
  }
}

}  // namespace hostmoe::test
