#include "checkpoint/stated_activation.hpp"

#include <cfloat>
#include <cmath>

#include "base/errors.hpp"

namespace hostmoe::checkpoint {
namespace {

using detail::traits_of;

bool are_alike(Activation a, Activation b) {
  const auto real_limit = [](const Activation& of) {
    return of.limit != 0 ? of.limit : traits_of(of.kind).usual_limit;
  };
  // Without a limit, those two have one formula.
  for (Activation* each : {&a, &b}) {
    if (each->kind == ActivationKind::swiglu_capped && std::isinf(real_limit(*each)))
      each->kind = ActivationKind::swiglu;
  }
  return a.kind == b.kind && real_limit(a) == real_limit(b) && (!traits_of(a.kind).reads_alpha || a.alpha == b.alpha);
}

std::optional<Activation> own_activation(const Model& model, int layer) {
  try {
    return model.activation(layer);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// The architecture adds its defaults to the file's settings.
ActivationSettings settings_of(const Activation& own) {
  if (own.kind == ActivationKind::situ) return {.situ_limit = own.limit, .situ_alpha = own.alpha};
  return {.swiglu_limit = own.limit, .swiglu_alpha = traits_of(own.kind).reads_alpha ? own.alpha : 0};
}

float usable(double constant, std::string_view name) {
  if (!(constant >= 0 && (constant <= FLT_MAX || std::isinf(constant))))
    throw unsupported("the checkpoint's {} for the activation is missing or malformed, so it must be stated", name);
  return static_cast<float>(constant);
}

float limit_for(ActivationKind kind, const ActivationSettings& settings) {
  const bool is_situ = kind == ActivationKind::situ;
  const double limit = is_situ ? settings.situ_limit : traits_of(kind).takes_limit ? settings.swiglu_limit : 0;
  const auto is_set = [](double value) { return value != 0 && !std::isinf(value); };
  if (limit == 0 && (is_set(settings.swiglu_limit) || is_set(settings.situ_limit))) {
    throw unsupported(
        "the checkpoint gives its activation a limit that does not fit the stated kind: state a limit too, or "
        "infinity for none");
  }
  return usable(limit, "limit");
}

}  // namespace

ChosenActivation complete_activation(Activation stated, const Model& model, int layer) {
  // No activation makes up for what such a family does, so this throws the reason.
  if (model.family() != nullptr && !model.family()->refusal.empty()) (void)model.activation(layer);

  const std::optional<Activation> own = own_activation(model, layer);
  const ActivationSettings settings = own ? settings_of(*own) : model.activation_settings(layer);
  if (stated.limit == 0) stated.limit = limit_for(stated.kind, settings);
  if (stated.limit == INFINITY && traits_of(stated.kind).usual_limit == INFINITY) stated.limit = 0;
  if (const double alpha = stated.kind == ActivationKind::situ ? settings.situ_alpha : settings.swiglu_alpha;
      traits_of(stated.kind).reads_alpha && stated.alpha == Activation{}.alpha && alpha != 0) {
    stated.alpha = usable(alpha, "alpha");
  }
  if (!own || are_alike(stated, *own)) return {stated};
  return {stated, fmt::format("the stated activation differs from the checkpoint's own{}, and is used instead",
                              own->limit != 0 ? fmt::format(", which has the limit {}", own->limit) : "")};
}

}  // namespace hostmoe::checkpoint
