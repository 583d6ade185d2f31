#pragma once

#include "tests/support/common.hpp"

namespace hostmoe::test {

// A layer and a batch that would take many minutes, so every test must cancel the call.
class EndlessCall {
 public:
  EndlessCall(Backend& backend, Random& random) : layer_(backend.load(random_experts(kWide, Format::f32, random))) {}

  Future submit(bool background) {
    return layer_.submit({.tokens = kTokens,
                          .top_k = kWide.top_k,
                          .hidden_states = states_.data(),
                          .expert_ids = ids_.data(),
                          .router_weights = states_.data(),
                          .output = output_.data(),
                          .background = background});
  }

 private:
  static constexpr Shape kWide{32, 32768, 1, 64};
  static constexpr int kTokens = 1 << 16;

  std::vector<float> states_ = std::vector<float>(std::size_t{kTokens} * kWide.top_k);
  std::vector<float> output_ = std::vector<float>(states_.size());
  std::vector<std::int32_t> ids_ = std::vector<std::int32_t>(states_.size());
  Layer layer_;
};

}  // namespace hostmoe::test
