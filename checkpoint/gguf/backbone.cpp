#include "checkpoint/gguf/backbone.hpp"

#include <climits>
#include <set>

#include "checkpoint/gguf/tensors.hpp"

namespace hostmoe::checkpoint {
namespace {

// A setting of the architecture, which may have a value for each layer. It is 0 if there is none.
double setting_in(const GgufHeader& header, std::string_view name, std::size_t layer = 0) {
  const auto found = header.numbers.find(std::string(header.architecture()).append(name));
  if (found == header.numbers.end()) return 0;
  const std::size_t index = found->second.size() == 1 ? 0 : layer;
  return index < found->second.size() && found->second[index] > 0 ? std::min<double>(found->second[index], INT_MAX) : 0;
}

// llama.cpp knows the other models' patterns by their architecture, so those count as having none.
bool has_sliding_window(const GgufHeader& header, int layer) {
  if (header.architecture() == "gpt-oss") return layer % 2 == 0;
  const auto pattern = static_cast<int>(setting_in(header, ".attention.sliding_window_pattern", layer));
  return pattern == 1 || (pattern > 1 && (layer + 1) % pattern != 0);
}

// The tensors that make a layer's keys and values show how many numbers it keeps of each token.
double cached_numbers(const GgufHeader& header, const GgufName& name, const GgufTensor& tensor) {
  if (name.role == "attn_qkv.weight") {
    const double heads = setting_in(header, ".attention.head_count", name.layer);
    const double cached_heads = 2 * setting_in(header, ".attention.head_count_kv", name.layer);
    if (tensor.shape.empty() || heads == 0) return 0;
    return static_cast<double>(tensor.shape.back()) * cached_heads / (heads + cached_heads);
  }
  const bool is_cached = name.role == "attn_k.weight" || name.role == "attn_v.weight" ||
                         name.role == "attn_kv.weight" || name.role == "attn_kv_a_mqa.weight";
  return is_cached && !tensor.shape.empty() ? static_cast<double>(tensor.shape.back()) : 0;
}

}  // namespace

Backbone gguf_backbone(const GgufHeader& header) {
  Backbone backbone;
  if (const double longest = setting_in(header, ".context_length"); longest >= 1)
    backbone.longest_context = static_cast<int>(longest);
  const double layers = setting_in(header, ".block_count");
  if (const double drafts = setting_in(header, ".nextn_predict_layers"); drafts > 0 && drafts < layers)
    backbone.first_draft_layer = static_cast<int>(layers - drafts);

  std::map<int, double> numbers_by_layer;
  std::set<int> recurrent_layers;
  for (const auto& [full_name, tensor] : header.tensors) {
    const std::optional<GgufName> name = parse_gguf_name(full_name);
    if (gguf_expert_layer(full_name) || (name && backbone.drafts(name->layer))) continue;
    const bool is_embedding = full_name == "token_embd.weight";
    if (is_table(full_name)) {
      backbone.table_bytes += bytes_in(tensor);
    } else if (is_embedding && header.tensors.contains("output.weight")) {
      backbone.embedding_bytes += bytes_in(tensor);
    } else {
      backbone.bytes += bytes_in(tensor);
      backbone.weights += weights_in(tensor);
    }
    if (!name) continue;
    numbers_by_layer[name->layer] += cached_numbers(header, *name, tensor);
    if (name->role.starts_with("ssm_")) recurrent_layers.insert(name->layer);
  }
  for (const auto& [layer, numbers] : numbers_by_layer) {
    if (!recurrent_layers.contains(layer) && !has_sliding_window(header, layer)) backbone.context_bytes += 2 * numbers;
  }
  return backbone;
}

}  // namespace hostmoe::checkpoint
