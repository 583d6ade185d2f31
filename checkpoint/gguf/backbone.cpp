#include "checkpoint/gguf/backbone.hpp"

#include <fmt/format.h>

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
double cached_numbers(const GgufHeader& header, int layer) {
  const auto rows_of = [&](std::string_view role) {
    const auto found = header.tensors.find(fmt::format("blk.{}.attn_{}.weight", layer, role));
    const bool has_rows = found != header.tensors.end() && !found->second.shape.empty();
    return has_rows ? static_cast<double>(found->second.shape.back()) : 0;
  };
  const auto setting = [&](std::string_view name) { return setting_in(header, name, layer); };
  const double heads = setting(".attention.head_count_kv");
  if (const double latent = rows_of("kv_a_mqa"); latent > 0) {
    // With the first files of DeepSeek's kind, llama.cpp keeps whole keys and values.
    if (rows_of("kv_b") == 0 || setting(".attention.key_length_mla") > 0) return latent;
    return heads * (setting(".attention.key_length") + setting(".attention.value_length"));
  }
  if (const double merged = rows_of("qkv"); merged > 0 && heads > 0)
    return merged * 2 * heads / (setting(".attention.head_count") + 2 * heads);
  // Values that are made by the keys' matrix are still kept apart.
  return rows_of("kv") + rows_of("k") + (rows_of("v") > 0 ? rows_of("v") : rows_of("k"));
}

void add_context_of(const GgufHeader& header, int layer, ContextCost& context) {
  const double bytes = 2 * cached_numbers(header, layer);
  if (header.numbers.contains(std::string(header.architecture()) + ".attention.compress_ratios")) {
    const double ratio = setting_in(header, ".attention.compress_ratios", layer);
    if (ratio >= 1) context.whole += bytes / ratio;
    context.windowed += bytes;
  } else {
    (has_sliding_window(header, layer) ? context.windowed : context.whole) += bytes;
  }
}

}  // namespace

Backbone gguf_backbone(const GgufHeader& header) {
  Backbone backbone;
  if (const double longest = setting_in(header, ".context_length"); longest >= 1)
    backbone.longest_context = static_cast<int>(longest);
  const double layers = setting_in(header, ".block_count");
  if (const double drafts = setting_in(header, ".nextn_predict_layers"); drafts > 0 && drafts < layers)
    backbone.first_draft_layer = static_cast<int>(layers - drafts);

  std::set<int> all_layers;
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
    all_layers.insert(name->layer);
    if (name->role.starts_with("ssm_")) recurrent_layers.insert(name->layer);
  }
  backbone.context.window = static_cast<int>(setting_in(header, ".attention.sliding_window"));
  for (const int layer : all_layers) {
    if (!recurrent_layers.contains(layer)) add_context_of(header, layer, backbone.context);
  }
  return backbone;
}

}  // namespace hostmoe::checkpoint
