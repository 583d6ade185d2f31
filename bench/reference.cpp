#include "bench/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>

#include "kernels/row_source.hpp"

namespace hostmoe::bench {
namespace {

// Each is one token's.
using Vectors = std::vector<std::vector<double>>;

Vectors project(const Projection& projection, int experts, int expert, int rows, const Vectors& inputs) {
  const int columns = static_cast<int>(inputs[0].size());
  const auto source = kernels::rows_of(projection, experts, rows, columns);
  std::vector<std::byte> buffer(source->row_size);
  std::vector<float> weights(columns);
  Vectors outputs(inputs.size(), std::vector<double>(rows));
  for (int row = 0; row < rows; ++row) {
    source->format.decode_row(source->read(expert, row, 1, buffer.data()).data, columns, weights.data());
    const std::size_t index = static_cast<std::size_t>(expert) * rows + row;
    const std::span<const float> scales = projection.scales;
    const double scale = scales.empty() ? 1 : scales[std::ssize(scales) == experts ? expert : index];
    const double bias = projection.bias.empty() ? 0 : projection.bias[index];
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      outputs[i][row] = std::transform_reduce(inputs[i].begin(), inputs[i].end(), weights.begin(), 0.0) * scale + bias;
    }
  }
  return outputs;
}

Vectors through_expert(const Experts& experts, int expert, const Vectors& inputs) {
  const auto first = [&](const Projection& projection) {
    return project(projection, experts.count, expert, experts.intermediate_size, inputs);
  };
  Vectors middles = first(experts.up);
  const Vectors gates = experts.activation.gated() ? first(experts.gate) : middles;
  for (std::size_t i = 0; i < middles.size(); ++i) {
    std::ranges::transform(gates[i], middles[i], middles[i].begin(),
                           [&](double gate, double up) { return reference_activation(experts.activation, gate, up); });
  }
  return project(experts.down, experts.count, expert, experts.hidden_size, middles);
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

std::vector<double> reference_output(const Experts& experts, std::span<const float> hidden_states,
                                     std::span<const std::int32_t> expert_ids, std::span<const float> router_weights) {
  const std::size_t hidden = experts.hidden_size;
  const auto row_of = [&](std::size_t slot) {
    return slot / (expert_ids.size() * hidden / hidden_states.size()) * hidden;
  };
  std::map<int, std::vector<std::size_t>> slots_of;
  for (std::size_t slot = 0; slot < expert_ids.size(); ++slot) {
    if (expert_ids[slot] != -1 && expert_ids[slot] != experts.count) slots_of[expert_ids[slot]].push_back(slot);
  }
  std::vector<double> output(hidden_states.size());
  for (const auto& [expert, slots] : slots_of) {
    Vectors inputs;
    for (const std::size_t slot : slots) {
      const std::span<const float> state = hidden_states.subspan(row_of(slot), hidden);
      for (double& value : inputs.emplace_back(state.begin(), state.end()))
        value *= experts.router_weight_on_input ? router_weights[slot] : 1;
    }
    const Vectors results = through_expert(experts, expert, inputs);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const double weight = experts.router_weight_on_input ? 1 : router_weights[slots[i]];
      for (std::size_t column = 0; column < hidden; ++column)
        output[row_of(slots[i]) + column] += weight * results[i][column];
    }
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
