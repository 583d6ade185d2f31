#include "checkpoint/hub/config.hpp"

#include <fmt/format.h>

#include <cfloat>
#include <climits>
#include <cmath>
#include <set>

#include "hostmoe/error.hpp"
#include "io/file.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

using nlohmann::json;

// Null if there is none.
const json& member(const json& object, std::string_view key) {
  static const json kNull;
  const auto found = object.find(std::string(key));
  return found != object.end() ? *found : kNull;
}

// A model with images nests its language model's settings. Those win.
class Settings {
 public:
  explicit Settings(const json& top) : top_(top) {}

  [[nodiscard]] const json* find(std::string_view key) const {
    for (const json* level : {&member(top_, "text_config"), &member(top_, "llm_config"), &top_}) {
      if (level->contains(std::string(key))) return &member(*level, key);
    }
    return nullptr;
  }

  [[nodiscard]] std::optional<std::string> text(std::string_view key) const {
    const json* value = find(key);
    if (value == nullptr || value->is_null()) return std::nullopt;
    if (!value->is_string()) throw Error(ErrorKind::bad_file, fmt::format("{} must be a string", key));
    return value->get<std::string>();
  }

  // Under the first of the keys that has a positive one.
  [[nodiscard]] std::optional<int> count(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      if (const json* value = find(key); value != nullptr && as_count(*value) > 0) return as_count(*value);
    }
    return std::nullopt;
  }

  [[nodiscard]] Constant constant(std::string_view key) const {
    const json* value = find(key);
    if (value == nullptr) return std::nullopt;
    return value->is_null() ? 0 : value->is_number() ? value->get<double>() : NAN;
  }

  // 0 for anything else.
  static int as_count(const json& value) {
    const double number = value.is_number() ? value.get<double>() : 0;
    return number >= 1 && number <= INT_MAX && number == std::floor(number) ? static_cast<int>(number) : 0;
  }

 private:
  const json& top_;
};

void read_block(const json& sizes, Quantization& quantization) {
  if (sizes.is_null()) return;
  if (!sizes.is_array() || sizes.size() != 2 || Settings::as_count(sizes[0]) == 0 ||
      Settings::as_count(sizes[1]) == 0) {
    throw Error(ErrorKind::bad_file, "the block size in quantization_config must be two whole numbers");
  }
  quantization.block = {Settings::as_count(sizes[0]), Settings::as_count(sizes[1])};
}

// compressed-tensors can fold a rotation into the weights, or leave it to be applied as the model runs.
bool transforms_activations(const json& transforms) {
  for (const json& group : member(transforms, "config_groups")) {
    for (const json& step : member(group, "apply")) {
      if (const json& location = member(step, "location"); location == "input" || location == "output") return true;
    }
  }
  return false;
}

Quantization read_quantization(const json& config) {
  const Settings settings(config);
  Quantization quantization{.method = settings.text("quant_method").value_or("")};
  for (char& letter : quantization.method) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  quantization.gptq_format = settings.text("checkpoint_format").value_or(settings.text("format").value_or("gptq"));
  if (member(config, "is_marlin_format") == true) quantization.gptq_format = "marlin";
  quantization.divides_by_scales = !member(config, "weight_scale_semantics").is_null();
  quantization.transforms_activations = transforms_activations(member(config, "transform_config"));
  read_block(member(config, "weight_block_size"), quantization);

  std::set<int> bits = {Settings::as_count(member(config, "bits")), 0};
  std::set<int> group_sizes = {Settings::as_count(member(config, "group_size")), 0};
  for (const json& group : member(config, "config_groups")) {
    const json& weights = member(group, "weights");
    read_block(member(weights, "block_structure"), quantization);
    bits.insert(Settings::as_count(member(weights, "num_bits")));
    group_sizes.insert(Settings::as_count(member(weights, "group_size")));
  }
  quantization.bits = bits.size() == 2 ? *bits.rbegin() : 0;
  quantization.group_size = group_sizes.size() == 2 ? *group_sizes.rbegin() : 0;
  return quantization;
}

bool names_function_of(ActivationKind kind, std::string_view function) {
  if (kind == ActivationKind::geglu) return function == "gelu_pytorch_tanh" || function == "gelu_new";
  return kind == ActivationKind::relu2 ? function == "relu2" : function == "silu" || function == "swish";
}

float checked(const char* key, double value) {
  if (!(value >= 0 && value <= FLT_MAX))
    throw Error(ErrorKind::bad_file, fmt::format("{} in config.json must be a number, 0 or more", key));
  return static_cast<float>(value);
}

}  // namespace

Activation HubConfig::activation() const {
  if (family == nullptr) refuse_architecture(&Family::hub, "model_type in config.json", model_type);
  if (function && !names_function_of(family->activation, *function)) {
    throw Error(ErrorKind::unsupported,
                fmt::format("{} in config.json is '{}', which '{}' is not known to have: state the experts' activation",
                            family->hub_function, io::printable(*function), model_type));
  }
  Activation activation{family->activation, checked("swiglu_limit", limit.value_or(family->hub_limit))};
  if (activation.limit != 0 && family->hub_limit == 0) {
    throw Error(
        ErrorKind::unsupported,
        fmt::format("config.json has a swiglu_limit, which '{}' is not known to have: state the experts' activation",
                    model_type));
  }
  if (activation.kind == ActivationKind::swiglu_oai) {
    if (activation.limit == 0) activation.limit = INFINITY;
    activation.alpha = checked("swiglu_alpha", alpha == 0 ? NAN : alpha.value_or(activation.alpha));
  }
  return activation;
}

HubConfig parse_hub_config(std::span<const std::byte> file) {
  const json top = io::parse_json_object(file);
  const Settings settings(top);
  HubConfig config;
  config.model_type = settings.text("model_type").value_or("");
  config.family = find_family(&Family::hub, config.model_type);
  if (config.family != nullptr && !config.family->hub_function.empty())
    config.function = settings.text(config.family->hub_function);
  config.limit = settings.constant("swiglu_limit");
  config.alpha = settings.constant("swiglu_alpha");
  config.experts = settings.count({"n_routed_experts", "num_local_experts", "num_experts"});
  config.top_k = settings.count({"num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_top_k"});
  config.hidden_size = settings.count({"moe_latent_size", "hidden_size"});
  const json* nested = settings.find("quantization_config");
  config.quantization =
      read_quantization(nested != nullptr && !nested->is_null() ? *nested : member(top, "quantization_config"));
  return config;
}

Quantization parse_quantize_config(std::span<const std::byte> file) {
  Quantization quantization = read_quantization(io::parse_json_object(file));
  if (quantization.method.empty()) quantization.method = "gptq";
  return quantization;
}

}  // namespace hostmoe::checkpoint
