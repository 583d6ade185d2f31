// Random weights and inputs, for the benchmarks and the tests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "hostmoe/batch.hpp"
#include "hostmoe/weights.hpp"
#include "kernels/registry.hpp"

namespace hostmoe::bench {

using Random = std::mt19937_64;

struct Shape {
  int hidden = 0;
  int intermediate = 0;
  int experts = 0;
  int top_k = 0;
};

struct Formats {
  Format gate;
  Format up;
  Format down;
};

// Rows of random codes, with scales that keep a unit input near unit size, if the blocks alone can.
std::vector<std::byte> random_rows(const kernels::FormatInfo& info, std::size_t rows, int columns, Random& random);

// The result owns its weights.
Experts random_experts(Shape shape, Formats formats, Random& random);

// The arrays of a call, with normally distributed hidden states.
struct Workload {
  Workload(Shape layer_shape, int token_count, Random& random);

  // Gives each token top_k different experts, uniformly.
  void reroute(Random& random);

  [[nodiscard]] int active_experts() const;
  [[nodiscard]] Batch batch();

  // The reference's output, and the output's relative error against it, for every `step`-th token up to the last.
  [[nodiscard]] std::vector<double> expected(const Experts& experts, int step = 1) const;
  [[nodiscard]] double error(const Experts& experts, int step = 1) const;

  Shape shape;
  int tokens;
  std::vector<float> hidden_states;
  std::vector<std::int32_t> expert_ids;
  std::vector<float> router_weights;
  std::vector<float> output;
};

}  // namespace hostmoe::bench
