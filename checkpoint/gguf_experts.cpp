#include "checkpoint/gguf_experts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <limits>

#include "checkpoint/families.hpp"
#include "checkpoint/gguf_tensors.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::checkpoint {
namespace {

std::string architecture_of(const GgufHeader& header) {
  const auto found = header.strings.find("general.architecture");
  return found != header.strings.end() ? found->second : "";
}

void check_layer_exists(const GgufHeader& header, int layer) {
  const std::vector<int> layers = expert_layers(header);
  if (layers.empty()) throw Error("no layer has routed experts (no blk.N.ffn_*_exps tensors)");
  if (!std::binary_search(layers.begin(), layers.end(), layer)) {
    throw Error(fmt::format("layer {} has no routed experts; {} layers between {} and {} do", layer, layers.size(),
                            layers.front(), layers.back()));
  }
}

const Family* find_family(const GgufHeader& header) {
  const auto* found = std::ranges::find(kFamilies, architecture_of(header), &Family::architecture);
  return found != kFamilies.end() ? found : nullptr;
}

[[noreturn]] void refuse_architecture(const std::string& architecture) {
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) known.push_back(family.architecture);
  throw Error(fmt::format("{}, so the experts' activation must be stated (known: {})",
                          architecture.empty()
                              ? "general.architecture is missing"
                              : fmt::format("architecture '{}' is unknown", io::printable(architecture)),
                          fmt::join(known, ", ")));
}

// One value for all layers, or one for each. 0 is none.
float limit_under(const GgufHeader& header, const std::string& key, int layer) {
  const auto found = header.numbers.find(key);
  if (found == header.numbers.end()) return 0;
  const std::vector<double>& limits = found->second;
  const std::size_t index = limits.size() == 1 ? 0 : layer;
  if (index >= limits.size() || !(limits[index] >= 0 && limits[index] <= std::numeric_limits<float>::max())) {
    throw Error(fmt::format("{} has no usable limit for layer {}", key, layer));
  }
  return static_cast<float>(limits[index]);
}

Activation activation_of(const GgufHeader& header, int layer) {
  const std::string architecture = architecture_of(header);
  const Family* family = find_family(header);
  if (family == nullptr) refuse_architecture(architecture);
  const std::string key = architecture + ".swiglu_clamp_exp";
  if (family->limit == Limit::always && !header.numbers.contains(key)) {
    throw Error(fmt::format("{} is missing, so the experts' activation must be stated", key));
  }
  const float limit = limit_under(header, key, layer);
  if ((limit != 0 && family->limit == Limit::never) ||
      limit_under(header, architecture + ".swiglu_clamp", layer) != 0) {
    throw Error(fmt::format("the metadata asks for a clamped activation, which '{}' is not known to have: state it",
                            architecture));
  }
  return {family->activation, limit};
}

// With `halves` of 2, each expert's gate rows come first and its up rows after them.
std::vector<Projection> read_projections(LayerTensors& tensors, std::string_view kind, const Stack& stack, int halves) {
  const auto role = [&](std::string_view suffix) { return fmt::format("ffn_{}_exps.{}", kind, suffix); };
  const std::vector<float> biases = tensors.floats(role("bias"), stack.count, stack.rows);
  const std::span<const float> scales = tensors.keep(tensors.floats(role("scale"), stack.count, 1));
  tensors.skip(role("input_scale"));  // for runtimes that round activations to four bits

  const std::size_t stride = stack.projection.data.size() / stack.count;
  const std::size_t rows = stack.rows / halves;
  std::vector<Projection> projections;
  for (int half = 0; half < halves; ++half) {
    std::vector<float> bias;
    for (std::size_t first = half * rows; first < biases.size(); first += stack.rows) {
      bias.insert(bias.end(), biases.data() + first, biases.data() + first + rows);
    }
    projections.push_back({.format = stack.projection.format,
                           .data = stack.projection.data.subspan(half * stride / halves),
                           .expert_stride = stride,
                           .scales = scales,
                           .bias = tensors.keep(std::move(bias))});
  }
  return projections;
}

std::vector<Projection> read_first_projections(LayerTensors& tensors, std::string_view kind, const Stack& down,
                                               int halves) {
  const Stack stack = tensors.stack(fmt::format("ffn_{}_exps.weight", kind));
  const std::int64_t rows = std::int64_t{halves} * down.columns;
  if (stack.count != down.count || stack.columns != down.rows || stack.rows != rows) {
    throw Error(fmt::format("tensor '{}' has shape [{}, {}, {}], but '{}' implies [{}, {}, {}]", stack.name,
                            stack.columns, stack.rows, stack.count, down.name, down.rows, rows, down.count));
  }
  return read_projections(tensors, kind, stack, halves);
}

}  // namespace

std::vector<int> expert_layers(const GgufHeader& header) {
  std::set<int> layers;
  for (const auto& entry : header.tensors) {
    if (const auto name = parse_expert_name(entry.first)) layers.insert(name->layer);
  }
  return {layers.begin(), layers.end()};
}

std::optional<int> experts_per_token(const GgufHeader& header) {
  const double count = header.number(architecture_of(header) + ".expert_used_count").value_or(0);
  return count >= 1 && count <= INT_MAX ? std::optional(static_cast<int>(count)) : std::nullopt;
}

Experts describe_experts(const GgufHeader& header, std::vector<MappedPart> parts, int layer,
                         const std::optional<Activation>& activation) {
  check_layer_exists(header, layer);
  if (header.numbers.contains("prism.hadamard.version")) {
    throw Error("prism.hadamard.version says that the weights expect rotated inputs, which is not supported");
  }
  Experts experts{.activation = activation ? *activation : activation_of(header, layer)};
  if (const Family* family = find_family(header)) experts.router_weight_on_input = family->router_weight_on_input;

  LayerTensors tensors(header, std::move(parts), layer);
  const Stack down = tensors.stack("ffn_down_exps.weight");
  experts.count = down.count;
  experts.hidden_size = down.rows;
  experts.intermediate_size = down.columns;
  experts.down = read_projections(tensors, "down", down, 1)[0];
  if (experts.activation.gated() && tensors.has("ffn_gate_up_exps.weight")) {
    const std::vector<Projection> halves = read_first_projections(tensors, "gate_up", down, 2);
    experts.gate = halves[0];
    experts.up = halves[1];
  } else {
    if (experts.activation.gated()) experts.gate = read_first_projections(tensors, "gate", down, 1)[0];
    experts.up = read_first_projections(tensors, "up", down, 1)[0];
  }
  tensors.refuse_unused();
  experts.owner = tensors.owner();
  return experts;
}

}  // namespace hostmoe::checkpoint
