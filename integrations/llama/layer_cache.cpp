#include "integrations/llama/layer_cache.hpp"

#include <algorithm>
#include <array>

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

Layer load(const Recipe& recipe) {
  std::array<std::vector<float>, 3> biases;
  const Experts experts{.count = recipe.count,
                        .hidden_size = recipe.hidden_size,
                        .intermediate_size = recipe.intermediate_size,
                        .gate = describe(recipe.gate, recipe.count, recipe.intermediate_size, biases[0]),
                        .up = describe(recipe.up, recipe.count, recipe.intermediate_size, biases[1]),
                        .down = describe(recipe.down, recipe.count, recipe.hidden_size, biases[2]),
                        .activation = {recipe.activation, recipe.limit, recipe.alpha}};
  const Held& down = *recipe.down.held;
  return down.workers->backend.load(experts, {.layout = down.is_in_place ? Layout::in_place : Layout::packed,
                                              .from_environment = {.layout = false, .quantize_bits = false}});
}

}  // namespace

std::shared_ptr<const Layer> LayerCache::find_or_load(const void* down, const Recipe& recipe) {
  const std::lock_guard lock(mutex_);
  std::deque<Entry>& entries = by_down_[down];
  if (const auto found = std::ranges::find(entries, recipe, &Entry::recipe); found != entries.end())
    return found->layer;
  // An outdated layer would keep the weights alive that have been packed anew since.
  std::erase_if(entries, [&](const Entry& entry) {
    return entry.recipe.biases_version != recipe.biases_version || entry.recipe.down.held != recipe.down.held;
  });
  constexpr std::size_t kMostRecipes = 4;
  if (entries.size() == kMostRecipes) entries.pop_front();
  entries.push_back({recipe, std::make_shared<Layer>(load(recipe))});
  return entries.back().layer;
}

}  // namespace hostmoe::llama
