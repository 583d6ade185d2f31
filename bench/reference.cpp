#include "bench/reference.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/registry.hpp"

namespace hostmoe::bench {
namespace {

std::vector<double> project(const Projection& projection, int expert, int rows, const std::vector<double>& input) {
  const int columns = static_cast<int>(input.size());
  const std::size_t row_size = row_bytes(projection.format, columns);
  const std::size_t stride = projection.expert_stride != 0 ? projection.expert_stride : row_size * rows;
  std::vector<float> weights(columns);
  std::vector<double> output(rows);
  for (int row = 0; row < rows; ++row) {
    kernels::format_info(projection.format)
        .decode_row(&projection.data[expert * stride + row * row_size], columns, weights.data());
    output[row] = std::inner_product(input.begin(), input.end(), weights.begin(), 0.0);
  }
  return output;
}

}  // namespace

std::vector<double> reference_output(const Experts& experts, std::span<const float> hidden_state,
                                     std::span<const std::int32_t> expert_ids, std::span<const float> router_weights) {
  const std::vector<double> input(hidden_state.begin(), hidden_state.end());
  std::vector<double> output(experts.hidden_size);
  for (std::size_t slot = 0; slot < expert_ids.size(); ++slot) {
    const int expert = expert_ids[slot];
    if (expert == -1 || expert == experts.count) continue;
    const std::vector<double> gate = project(experts.gate, expert, experts.intermediate_size, input);
    std::vector<double> middle = project(experts.up, expert, experts.intermediate_size, input);
    for (std::size_t i = 0; i < middle.size(); ++i) middle[i] *= gate[i] / (1 + std::exp(-gate[i]));
    const std::vector<double> down = project(experts.down, expert, experts.hidden_size, middle);
    for (std::size_t i = 0; i < down.size(); ++i) output[i] += router_weights[slot] * down[i];
  }
  return output;
}

double relative_error(std::span<const float> actual, std::span<const double> expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kInfinity;
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  if (!std::isfinite(difference)) return kInfinity;
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace hostmoe::bench
