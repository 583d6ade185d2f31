// What a model has beside its routed experts. hostmoe never computes it, but it decides what else fits on the GPU.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

namespace hostmoe::checkpoint {

// The keys and values of one token take so many bytes, in 16 bits. Layers with a fixed state count as none.
struct ContextCost {
  double whole = 0;     // This is in the layers that keep every token,
  double windowed = 0;  // and this in those that keep only a window
  int window = 0;       // of so many tokens.

  // llama.cpp keeps a window for each of four requests, and a chunk besides.
  [[nodiscard]] double bytes_for(double tokens) const {
    return whole * tokens + windowed * std::min(tokens, 4.0 * window + 2048);
  }
};

// Sizes are floats, because those that a damaged file states could overflow an integer.
struct Backbone {
  // Every token goes through these: attention, shared experts, dense layers and the output's matrix.
  double weights = 0;
  double bytes = 0;

  // A token reads only one row of its embedding, and a few of the tables of n-grams that some models have.
  double embedding_bytes = 0;
  double table_bytes = 0;

  ContextCost context{};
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
