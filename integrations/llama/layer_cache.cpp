#include "integrations/llama/layer_cache.hpp"

#include <algorithm>
#include <array>

#include "integrations/llama/router.hpp"

namespace hostmoe::llama {
namespace {

Projection describe(const Recipe::Step& step, int count, int rows, std::vector<float>& bias) {
  if (!step.held) return {};
  for (int expert = 0; step.bias != nullptr && expert < count; ++expert) {
    const float* first = step.bias + (expert * step.held->sources.size() + step.index) * rows;
    bias.insert(bias.end(), first, first + rows);
  }
  Projection projection = step.held->sources[step.index];
  projection.scales = step.scales;
  projection.bias = bias;
  return projection;
}

// GGUF calls a layer's tensors "blk.3.ffn_down_exps.weight" and so on.
std::string layer_name_of(const Tensor& weights) {
  constexpr std::string_view kPrefix = "blk.";
  std::string name = weights.name;
  if (!name.starts_with(kPrefix)) return name;
  return "layer " + name.substr(kPrefix.size(), name.find('.', kPrefix.size()) - kPrefix.size());
}

CachedLayer load(const Graph& graph, const Tensor& down_weights, const Recipe& recipe) {
  std::array<std::vector<float>, 3> biases;
  Experts experts{.count = recipe.count,
                  .hidden_size = recipe.hidden_size,
                  .intermediate_size = recipe.intermediate_size,
                  .gate = describe(recipe.gate, recipe.count, recipe.intermediate_size, biases[0]),
                  .up = describe(recipe.up, recipe.count, recipe.intermediate_size, biases[1]),
                  .down = describe(recipe.down, recipe.count, recipe.hidden_size, biases[2]),
                  .activation = {recipe.activation, recipe.limit, recipe.alpha},
                  .name = layer_name_of(down_weights)};
  const Held& down = *recipe.down.held;
  if (down.workers->may_look_ahead()) add_router(graph, down_weights, experts);
  const std::shared_ptr<const void> router_copy = std::exchange(experts.owner, nullptr);  // No layer need keep it.
  return {down.workers->backend.load(experts, {.layout = down.is_in_place ? Layout::in_place : Layout::packed,
                                               .from_environment = {.layout = false, .quantize_bits = false}}),
          experts.router.count > 0};
}

}  // namespace

std::shared_ptr<const CachedLayer> LayerCache::find_or_load(const Graph& graph, const Tensor& down,
                                                            const Recipe& recipe) {
  const std::lock_guard lock(mutex_);
  std::deque<Entry>& entries = by_down_[down.data];
  if (const auto found = std::ranges::find(entries, recipe, &Entry::recipe); found != entries.end())
    return found->layer;
  // An outdated layer would keep the weights alive that have been packed anew since.
  std::erase_if(entries, [&](const Entry& entry) {
    return entry.recipe.biases_version != recipe.biases_version || entry.recipe.down.held != recipe.down.held;
  });
  constexpr std::size_t kMostRecipes = 4;
  if (entries.size() == kMostRecipes) entries.pop_front();
  entries.push_back({recipe, std::make_shared<CachedLayer>(load(graph, down, recipe))});
  return entries.back().layer;
}

}  // namespace hostmoe::llama
