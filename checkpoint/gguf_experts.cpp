#include "checkpoint/gguf_experts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <set>
#include <string_view>

#include "hostmoe/error.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {
namespace {

// A GGUF file does not state its activation: it follows from the architecture. These use plain SwiGLU, with the router
// weight on the expert's output.
constexpr std::array<std::string_view, 16> kSwigluArchitectures = {
    "deepseek", "deepseek2",  "deepseek32", "glm-dsa",  "glm4moe",   "granite",  "granitehybrid", "granitemoe",
    "llama",    "minimax-m2", "olmoe",      "qwen2moe", "qwen35moe", "qwen3moe", "qwen3next",     "qwen3vlmoe"};

constexpr std::string_view kGate = "ffn_gate_exps.weight";
constexpr std::string_view kUp = "ffn_up_exps.weight";
constexpr std::string_view kGateUp = "ffn_gate_up_exps.weight";  // gate rows first; stands for the two above
constexpr std::string_view kDown = "ffn_down_exps.weight";

struct ExpertTensorName {
  int layer;
  std::string_view role;
};

// Splits "blk.<layer>.<role>", if the role has to do with routed experts.
std::optional<ExpertTensorName> parse_name(std::string_view name) {
  constexpr std::string_view kPrefix = "blk.";
  if (!name.starts_with(kPrefix) || name.find("_exps") == std::string_view::npos) return std::nullopt;
  int layer = 0;
  const auto [rest, error] = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), layer);
  if (error != std::errc() || *rest != '.') return std::nullopt;
  const std::string_view role = name.substr(rest + 1 - name.data());
  return role.starts_with("ffn_") && role != "ffn_norm_exps.weight" ? std::optional(ExpertTensorName{layer, role})
                                                                    : std::nullopt;
}

std::string architecture_of(const GgufHeader& header) {
  const auto found = header.strings.find("general.architecture");
  return found != header.strings.end() ? found->second : "";
}

std::string split_hint(const GgufHeader& header) {
  return header.number("split.count").value_or(0) > 1
             ? " (this is one part of a split model: merge the parts with llama-gguf-split --merge)"
             : "";
}

void check_layer_exists(const GgufHeader& header, int layer) {
  const std::vector<int> layers = expert_layers(header);
  if (layers.empty())
    throw Error(fmt::format("no layer has routed experts (no blk.N.ffn_*_exps tensors){}", split_hint(header)));
  if (!std::binary_search(layers.begin(), layers.end(), layer)) {
    throw Error(fmt::format("layer {} has no routed experts; {} layers between {} and {} do{}", layer, layers.size(),
                            layers.front(), layers.back(), split_hint(header)));
  }
}

void check_is_plain_swiglu(const GgufHeader& header, int layer) {
  const std::string architecture = architecture_of(header);
  if (architecture.empty()) {
    throw Error(
        fmt::format("general.architecture is missing, so the experts' activation is unknown{}", split_hint(header)));
  }
  if (std::find(kSwigluArchitectures.begin(), kSwigluArchitectures.end(), architecture) == kSwigluArchitectures.end()) {
    throw Error(fmt::format("architecture '{}' is not supported: its experts may not be plain SwiGLU (supported: {})",
                            io::printable(architecture), fmt::join(kSwigluArchitectures, ", ")));
  }
  for (const char* key : {".swiglu_clamp_exp", ".swiglu_clamp"}) {
    const auto clamps = header.numbers.find(architecture + key);
    if (clamps != header.numbers.end() &&
        std::ranges::any_of(clamps->second, [](double limit) { return limit != 0; })) {
      throw Error(fmt::format("{} asks for a clamped activation, which is not supported", clamps->first));
    }
  }
  const bool merged = header.tensors.contains(fmt::format("blk.{}.{}", layer, kGateUp));
  for (const auto& entry : header.tensors) {
    const auto name = parse_name(entry.first);
    if (!name || name->layer != layer || name->role == kDown) continue;
    if (merged ? name->role == kGateUp : name->role == kGate || name->role == kUp) continue;
    throw Error(fmt::format("tensor '{}' is not supported, and ignoring it could give wrong results",
                            io::printable(entry.first)));
  }
}

// A [count, rows, columns] tensor whose bytes lie within the file.
struct Stack {
  std::string name;
  int count = 0;
  int rows = 0;
  int columns = 0;
  Projection projection;
};

Format format_of(const GgufTensor& tensor) {
  const std::string type = ggml_type_name(tensor.type);
  if (const std::optional<Format> format = find_format(type)) return *format;
  std::vector<std::string_view> supported;
  for (const Format format : all_formats()) supported.push_back(format_name(format));
  throw Error(fmt::format("type {} is not supported (supported: {})", type, fmt::join(supported, ", ")));
}

Stack locate(const GgufTensor& tensor, std::span<const std::byte> file) {
  std::vector<std::uint64_t> shape = tensor.shape;
  if (shape.size() == 2) shape.push_back(1);  // writers drop trailing dimensions of 1
  if (shape.size() == 4 && shape[3] == 1) shape.pop_back();
  if (shape.size() != 3 || std::ranges::any_of(shape, [](std::uint64_t size) { return size == 0 || size > INT_MAX; })) {
    throw Error(fmt::format("shape [{}] is not a stack of matrices", fmt::join(tensor.shape, ", ")));
  }
  Stack stack{
      {}, static_cast<int>(shape[2]), static_cast<int>(shape[1]), static_cast<int>(shape[0]), {format_of(tensor)}};
  std::uint64_t bytes = 0;
  if (__builtin_mul_overflow(row_bytes(stack.projection.format, stack.columns), shape[1] * shape[2], &bytes) ||
      tensor.offset > file.size() || bytes > file.size() - tensor.offset) {
    throw Error(fmt::format("its data ends beyond the file's {} bytes: the file is truncated", file.size()));
  }
  stack.projection.data = file.subspan(tensor.offset, bytes);
  return stack;
}

Stack find_stack(const GgufHeader& header, std::span<const std::byte> file, int layer, std::string_view role) {
  const std::string name = fmt::format("blk.{}.{}", layer, role);
  const auto found = header.tensors.find(name);
  if (found == header.tensors.end()) throw Error(fmt::format("tensor '{}' is missing{}", name, split_hint(header)));
  try {
    Stack stack = locate(found->second, file);
    stack.name = name;
    return stack;
  } catch (const Error& error) {
    throw Error(fmt::format("tensor '{}': {}", name, error.what()));
  }
}

}  // namespace

std::vector<int> expert_layers(const GgufHeader& header) {
  std::set<int> layers;
  for (const auto& entry : header.tensors) {
    if (const auto name = parse_name(entry.first)) layers.insert(name->layer);
  }
  return {layers.begin(), layers.end()};
}

std::optional<int> experts_per_token(const GgufHeader& header) {
  const double count = header.number(architecture_of(header) + ".expert_used_count").value_or(0);
  return count >= 1 && count <= INT_MAX ? std::optional(static_cast<int>(count)) : std::nullopt;
}

Experts describe_experts(const GgufHeader& header, std::span<const std::byte> file, int layer) {
  check_layer_exists(header, layer);
  check_is_plain_swiglu(header, layer);
  const Stack down = find_stack(header, file, layer, kDown);
  const auto matching_down = [&](std::string_view role, std::int64_t rows) {
    const Stack stack = find_stack(header, file, layer, role);
    if (stack.count != down.count || stack.columns != down.rows || stack.rows != rows) {
      throw Error(fmt::format("tensor '{}' has shape [{}, {}, {}], but '{}' implies [{}, {}, {}]", stack.name,
                              stack.columns, stack.rows, stack.count, down.name, down.rows, rows, down.count));
    }
    return stack.projection;
  };

  Experts experts{
      .count = down.count, .hidden_size = down.rows, .intermediate_size = down.columns, .down = down.projection};
  if (header.tensors.contains(fmt::format("blk.{}.{}", layer, kGateUp))) {
    experts.gate = matching_down(kGateUp, std::int64_t{2} * down.columns);
    experts.gate.expert_stride = experts.gate.data.size() / down.count;
    experts.up = experts.gate;
    experts.up.data = experts.gate.data.subspan(experts.gate.expert_stride / 2);
  } else {
    experts.gate = matching_down(kGate, down.columns);
    experts.up = matching_down(kUp, down.columns);
  }
  return experts;
}

}  // namespace hostmoe::checkpoint
