// What a model has beside its routed experts. hostmoe never computes it, but it decides what else fits on the GPU.
#pragma once

#include <optional>
#include <string_view>

namespace hostmoe::checkpoint {

// Sizes are floats, because those that a damaged file states could overflow an integer.
struct Backbone {
  // Every token goes through these: attention, shared experts, dense layers and the output's matrix.
  double weights = 0;
  double bytes = 0;

  // A token reads only one row of its embedding, and a few of the tables of n-grams that some models have.
  double embedding_bytes = 0;
  double table_bytes = 0;

  // The keys and values of one token, in 16 bits. Layers with a sliding window or a fixed state count as none.
  double context_bytes = 0;
  std::optional<int> longest_context{};

  // The layers from this one on only draft tokens. Runtimes load them only on request, so no size here includes them.
  std::optional<int> first_draft_layer{};

  [[nodiscard]] bool drafts(int layer) const { return first_draft_layer && layer >= *first_draft_layer; }
};

// Both containers name such tables alike.
inline bool is_table(std::string_view tensor) {
  const auto has = [&](std::string_view part) { return tensor.find(part) != std::string_view::npos; };
  return has("emb") && (has("ngram") || has("per_layer"));
}

}  // namespace hostmoe::checkpoint
