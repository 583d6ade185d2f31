#include "checkpoint/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "hostmoe/error.hpp"

namespace hostmoe::checkpoint {
namespace {

void check_layer_exists(const Model& model, int layer) {
  const std::vector<int> layers = model.layers();
  // The reason for refusing a family says more.
  if (layers.empty() && model.family() != nullptr && !model.family()->refusal.empty()) (void)model.activation(layer);
  if (layers.empty())
    throw Error(ErrorKind::unsupported,
                "no layer has routed experts: the model is dense, or names them in an unknown way");
  if (!std::binary_search(layers.begin(), layers.end(), layer)) {
    throw Error(ErrorKind::invalid_argument,
                fmt::format("layer {} has no routed experts; {} layers between {} and {} do", layer, layers.size(),
                            layers.front(), layers.back()));
  }
}

bool are_alike(Activation a, Activation b) {
  const auto real_limit = [](const Activation& of) {
    return of.limit != 0 ? of.limit : of.kind == ActivationKind::swiglu_oai ? 7 : INFINITY;
  };
  // Without a limit, those two have one formula.
  for (Activation* each : {&a, &b}) {
    if (each->kind == ActivationKind::swiglu_capped && std::isinf(real_limit(*each)))
      each->kind = ActivationKind::swiglu;
  }
  const bool reads_alpha = a.kind == ActivationKind::swiglu_oai || a.kind == ActivationKind::situ;
  return a.kind == b.kind && real_limit(a) == real_limit(b) && (!reads_alpha || a.alpha == b.alpha);
}

// It is empty unless the file speaks against the activation.
std::string doubt_about(const Activation& stated, const Model& model, int layer) {
  if (model.family() != nullptr && !model.family()->refusal.empty())
    return fmt::format("the stated activation is not all that this architecture computes: {}", model.family()->refusal);
  try {
    const Activation own = model.activation(layer);
    if (are_alike(stated, own)) return {};
    return fmt::format("the stated activation differs from the checkpoint's own{}, and is used instead",
                       own.limit != 0 ? fmt::format(", which has the limit {}", own.limit) : "");
  } catch (const Error&) {
    return stated.limit == 0 && model.mentions_limit(layer)
               ? "the checkpoint gives its activation a limit, and the stated one has none"
               : "";
  }
}

}  // namespace

Experts describe_experts(const Model& model, int layer, const std::optional<Activation>& activation) {
  check_layer_exists(model, layer);
  const Activation chosen = activation ? *activation : model.activation(layer);
  const auto storage = std::make_shared<LayerStorage>();
  Experts experts = model.weights(layer, storage);
  if (chosen.gated() != (experts.gate.source != nullptr)) {
    throw Error(
        ErrorKind::invalid_argument,
        fmt::format(fmt::runtime(chosen.gated() ? "the activation needs a gate, but layer {}'s gate tensors are missing"
                                                : "the activation has no gate, but layer {} has gate tensors"),
                    layer));
  }
  storage->check_unchanged();
  storage->forget_tensors();
  experts.activation = chosen;
  experts.router_weight_on_input |= model.family() != nullptr && model.family()->router_weight_on_input;
  experts.router_has_further_ids |= model.family() != nullptr && model.family()->router_has_further_ids;
  if (activation) experts.warning = doubt_about(*activation, model, layer);
  experts.owner = storage;
  return experts;
}

std::vector<StoredTensor> TensorIndex::copy_tensors(const Model& model, int layer, int expert) {
  std::unique_lock lock(mutex_);
  if (!layers_.contains(layer)) {
    check_layer_exists(model, layer);
    const auto storage = std::make_shared<LayerStorage>();
    layers_.emplace(layer, Described{model.weights(layer, storage).count, storage});
  }
  const Described& described = layers_.at(layer);
  lock.unlock();
  if (expert < 0 || expert >= described.experts) {
    throw Error(ErrorKind::invalid_argument,
                fmt::format("there is no expert {} among the {} of layer {}", expert, described.experts, layer));
  }
  return described.storage->tensors_of(expert);
}

}  // namespace hostmoe::checkpoint
