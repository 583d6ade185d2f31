#include "integrations/llama/layer_cache.hpp"

#include <array>

namespace hostmoe::llama {
namespace {

Projection describe(const Recipe::Step& step, int count, int rows, std::vector<float>& bias) {
  if (step.weights == nullptr) return {};
  for (int expert = 0; step.bias != nullptr && expert < count; ++expert) {
    const float* first = step.bias + (std::size_t{1} * expert * step.weights->projection_count() + step.index) * rows;
    bias.insert(bias.end(), first, first + rows);
  }
  Projection projection = step.weights->matrices(step.index).projection();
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
  return recipe.down.weights->backend().load(experts);
}

}  // namespace

std::shared_ptr<const Layer> LayerCache::find_or_load(const Recipe& recipe) {
  const std::lock_guard lock(mutex_);
  Entry& entry = by_down_[recipe.down.weights];
  if (entry.recipe != recipe) entry = {recipe, std::make_shared<Layer>(load(recipe))};
  return entry.layer;
}

}  // namespace hostmoe::llama
