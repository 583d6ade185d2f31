#include "checkpoint/model.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "checkpoint/stated_activation.hpp"

namespace hostmoe::checkpoint {
namespace {

void check_layer_exists(const Model& model, int layer) {
  const std::vector<int> layers = model.layers();
  // The reason for refusing a family says more.
  if (layers.empty() && model.family() != nullptr && !model.family()->refusal.empty()) (void)model.activation(layer);
  if (layers.empty())
    throw unsupported("no layer has routed experts: the model is dense, or names them in an unknown way");
  if (!std::binary_search(layers.begin(), layers.end(), layer)) {
    throw invalid_argument("layer {} has no routed experts; {} layers between {} and {} do", layer, layers.size(),
                           layers.front(), layers.back());
  }
}

}  // namespace

Experts describe_experts(const Model& model, int layer, const std::optional<Activation>& activation,
                         LiveLayers& live_layers) {
  check_layer_exists(model, layer);
  const auto [chosen, warning] =
      activation ? complete_activation(*activation, model, layer) : ChosenActivation{model.activation(layer)};
  const auto storage = std::make_shared<LayerStorage>(layer, model.size(layer));
  Experts experts = model.weights(layer, storage);
  if (chosen.gated() != (experts.gate.source.rows != nullptr)) {
    throw invalid_argument(
        fmt::runtime(chosen.gated() ? "the activation needs a gate, but layer {}'s gate tensors are missing"
                                    : "the activation has no gate, but layer {} has gate tensors"),
        layer);
  }
  storage->check_unchanged();
  storage->forget_tensors();
  experts.activation = chosen;
  experts.router_weight_on_input |= model.family() != nullptr && model.family()->router_weight_on_input;
  experts.router_has_further_ids |= model.family() != nullptr && model.family()->router_has_further_ids;
  experts.warning = warning;
  experts.router = describe_router(model.router_tensors(layer), experts, layer);
  experts.owner = storage;
  live_layers.add(storage);
  return experts;
}

std::vector<StoredTensor> TensorIndex::copy_tensors(const Model& model, int layer, int expert) {
  std::unique_lock lock(mutex_);
  if (!layers_.contains(layer)) {
    check_layer_exists(model, layer);
    const auto storage = std::make_shared<LayerStorage>(layer);
    layers_.emplace(layer, Described{model.weights(layer, storage).count, storage});
  }
  const Described& described = layers_.at(layer);
  lock.unlock();
  if (expert < 0 || expert >= described.experts)
    throw invalid_argument("there is no expert {} among the {} of layer {}", expert, described.experts, layer);
  return described.storage->tensors_of(expert);
}

}  // namespace hostmoe::checkpoint
