#include "bench/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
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
    if (!projection.scales.empty()) output[row] *= projection.scales[expert];
    if (!projection.bias.empty()) output[row] += projection.bias[static_cast<std::size_t>(expert) * rows + row];
  }
  return output;
}

}  // namespace

double reference_activation(const Activation& activation, double gate, double up) {
  const double usual_limit = activation.kind == ActivationKind::swiglu_oai ? 7 : HUGE_VAL;
  const double limit = activation.limit != 0 ? activation.limit : usual_limit;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const double capped = std::min(gate, limit);
  up = std::clamp(up, -limit, limit);
  switch (activation.kind) {
    case ActivationKind::swiglu: return capped * sigmoid(capped) * up;
    case ActivationKind::swiglu_capped: return std::min(gate * sigmoid(gate), limit) * up;
    case ActivationKind::swiglu_oai: return capped * sigmoid(activation.alpha * capped) * (up + 1);
    case ActivationKind::geglu:
      return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate))) * up;
    case ActivationKind::relu2: break;
  }
  return std::max(up, 0.0) * up;
}

std::vector<double> reference_output(const Experts& experts, std::span<const float> hidden_state,
                                     std::span<const std::int32_t> expert_ids, std::span<const float> router_weights) {
  std::vector<double> output(experts.hidden_size);
  for (std::size_t slot = 0; slot < expert_ids.size(); ++slot) {
    const int expert = expert_ids[slot];
    if (expert == -1 || expert == experts.count) continue;
    double weight = router_weights[slot];
    std::vector<double> input(hidden_state.begin(), hidden_state.end());
    if (experts.router_weight_on_input) {
      for (double& value : input) value *= weight;
      weight = 1;
    }
    std::vector<double> middle = project(experts.up, expert, experts.intermediate_size, input);
    const std::vector<double> gate =
        experts.activation.gated() ? project(experts.gate, expert, experts.intermediate_size, input) : middle;
    for (std::size_t i = 0; i < middle.size(); ++i)
      middle[i] = reference_activation(experts.activation, gate[i], middle[i]);
    const std::vector<double> down = project(experts.down, expert, experts.hidden_size, middle);
    for (std::size_t i = 0; i < down.size(); ++i) output[i] += weight * down[i];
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
