#include "integrations/llama/layer_cache.hpp"

#include <algorithm>
#include <array>

namespace hostmoe::llama {
namespace {

Projection describe(const Recipe::Step& step, int count, int rows, bool in_place, std::vector<float>& bias) {
  if (step.weights == nullptr) return {};
  for (int expert = 0; step.bias != nullptr && expert < count; ++expert) {
    const float* first = step.bias + (std::size_t{1} * expert * step.weights->projection_count() + step.index) * rows;
    bias.insert(bias.end(), first, first + rows);
  }
  Projection projection =
      in_place ? step.weights->plain_rows(step.index) : step.weights->matrices(step.index).projection();
  projection.scales = step.scales;
  projection.bias = bias;
  return projection;
}

Layer load(const Recipe& recipe) {
  // A layer has one layout, and the memory for copies may have run out in the middle of this one.
  bool in_place = false;
  for (const Recipe::Step* step : {&recipe.gate, &recipe.up, &recipe.down}) {
    if (step->weights == nullptr) continue;
    step->weights->prepare();
    in_place = in_place || step->weights->is_in_place();
  }
  std::array<std::vector<float>, 3> biases;
  const Experts experts{.count = recipe.count,
                        .hidden_size = recipe.hidden_size,
                        .intermediate_size = recipe.intermediate_size,
                        .gate = describe(recipe.gate, recipe.count, recipe.intermediate_size, in_place, biases[0]),
                        .up = describe(recipe.up, recipe.count, recipe.intermediate_size, in_place, biases[1]),
                        .down = describe(recipe.down, recipe.count, recipe.hidden_size, in_place, biases[2]),
                        .activation = {recipe.activation, recipe.limit, recipe.alpha}};
  return recipe.down.weights->workers()->backend.load(experts,
                                                      {.layout = in_place ? Layout::in_place : Layout::packed,
                                                       .from_environment = {.layout = false, .quantize_bits = false}});
}

}  // namespace

std::shared_ptr<const Layer> LayerCache::find_or_load(const Recipe& recipe) {
  const std::lock_guard lock(mutex_);
  std::deque<Entry>& entries = by_down_[recipe.down.weights];
  if (const auto found = std::ranges::find(entries, recipe, &Entry::recipe); found != entries.end())
    return found->layer;
  // An older version's layer would keep the weights alive that have been packed anew since.
  std::erase_if(entries,
                [&](const Entry& entry) { return entry.recipe.constants_version != recipe.constants_version; });
  constexpr std::size_t kMostRecipes = 4;
  if (entries.size() == kMostRecipes) entries.pop_front();
  entries.push_back({recipe, std::make_shared<Layer>(load(recipe))});
  return entries.back().layer;
}

}  // namespace hostmoe::llama
