#include "checkpoint/hub/config.hpp"

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <climits>
#include <cmath>
#include <set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "checkpoint/hub/settings.hpp"
#include "io/file.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

// compressed-tensors used to write "128x128". The result is null for any other text.
json sizes_in(std::string_view text) {
  const char* const end = text.data() + text.size();
  int rows = 0;
  int columns = 0;
  const char* cross = std::from_chars(text.data(), end, rows).ptr;
  if (cross == end || *cross != 'x' || std::from_chars(cross + 1, end, columns).ptr != end) return {};
  return {rows, columns};
}

void read_block(const json& given, Quantization& quantization) {
  if (given.is_null()) return;
  const json parsed = given.is_string() ? sizes_in(given.get<std::string>()) : json();
  const json& sizes = given.is_string() ? parsed : given;
  if (!sizes.is_array() || sizes.size() != 2 || Settings::as_count(sizes[0]) == 0 ||
      Settings::as_count(sizes[1]) == 0) {
    throw bad_file("the block size in quantization_config must be two whole numbers");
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

std::string_view rotation_key(const json& config) {
  if (transforms_activations(member(config, "transform_config"))) return "transform_config";
  for (const char* key : {"rotation_config", "spinquant_config", "hadamard_config"}) {  // AutoRound's
    if (!member(config, key).empty()) return key;
  }
  for (const json& step : member(config, "algo_config")) {  // Quark's
    if (member(step, "r4") == true || member(step, "online_r1_rotation") == true) return "algo_config";
  }
  return {};
}

// AutoRound and Quark name the type for the whole model, and again for each layer that differs.
bool has_other_nibbles(const json& config) {
  const auto is_other = [](const json& level) {
    const json& rounded = member(level, "data_type");
    const json& quark = member(member(level, "weight"), "dtype");
    return (rounded.is_string() && rounded.get<std::string>().starts_with("mx_int")) ||
           (quark.is_string() && quark != "fp4" && !quark.get<std::string>().starts_with("fp8"));
  };
  const auto any_is_other = [&](const char* key) {
    return std::any_of(member(config, key).begin(), member(config, key).end(), is_other);
  };
  return is_other(config) || is_other(member(config, "global_quant_config")) || any_is_other("extra_config") ||
         any_is_other("layer_quant_config");
}

std::string qweight_layout(const json& config, std::string_view method) {
  const Settings settings(config);
  if (member(config, "is_marlin_format") == true) return "marlin";
  if (method == "awq") {
    const std::string version = lower_case(settings.text("version").value_or(settings.text("format").value_or("gemm")));
    return version == "gemm" ? "awq" : "awq " + version;
  }
  if (method == "auto-round") {
    // It writes the formats of others, and older releases name them under another key.
    const std::string packing =
        settings.text("packing_format").value_or(settings.text("backend").value_or("auto_round:auto_gptq"));
    if (packing.find("awq") != std::string::npos) return "awq";
    if (packing == "auto_round" || packing == "auto_round:gptqmodel") return "gptq_v2";
    const bool is_gptq =
        packing == "auto" || packing == "auto_round:gptq" || packing.starts_with("auto_round:auto_gptq");
    return is_gptq ? "gptq" : packing;
  }
  return method == "gptq" ? settings.text("checkpoint_format").value_or(settings.text("format").value_or("gptq")) : "";
}

// Runtimes accept several spellings, of which ModelOpt's also name a type that the tensors show anyway.
std::string method_named(const std::string& spelling) {
  const std::string name = lower_case(spelling);
  return name.starts_with("modelopt_") ? "modelopt" : name == "compressed_tensors" ? "compressed-tensors" : name;
}

// The quantization notes it if the setting has another type.
const json& setting_of(const json& level, const char* key, bool is_flag, Quantization& quantization) {
  const json& value = member(level, key);
  if (value.is_null() || (is_flag ? value.is_boolean() : value.is_number())) return value;
  quantization.malformed =
      fmt::format("{} in the config must be {}, not {} {}", key, is_flag ? "true or false" : "a number",
                  value.is_structured() ? "an" : "a", value.type_name());
  return value;
}

Quantization read_quantization(const json& config, const char* usual_method = "") {
  const Settings settings(config);
  Quantization quantization{.method = method_named(settings.text("quant_method").value_or(usual_method))};
  const auto count = [&](const json& level, const char* key) {
    return Settings::as_count(setting_of(level, key, false, quantization));
  };
  const auto flag = [&](const json& level, const char* key) -> const json& {
    return setting_of(level, key, true, quantization);
  };
  quantization.gptq_format = qweight_layout(config, quantization.method);
  if (const json& symmetric = flag(config, "sym"); symmetric.is_boolean())
    quantization.is_symmetric = symmetric.get<bool>();
  quantization.varies_by_layer = !member(config, "dynamic").empty() || !member(config, "extra_config").empty();
  quantization.divides_by_scales = !member(config, "weight_scale_semantics").is_null();
  quantization.rotation_key = rotation_key(config);
  quantization.says_activation_order = member(config, "desc_act") == true && member(config, "static_groups") != true;
  quantization.has_other_nibbles = has_other_nibbles(config);
  read_block(member(config, "weight_block_size"), quantization);

  std::set<int> bits = {count(config, "bits"), 0};
  std::set<int> group_sizes = {count(config, "group_size"), 0};
  std::set<bool> symmetries;
  for (const json& group : member(config, "config_groups")) {
    const json& weights = member(group, "weights");
    if (weights.is_object()) symmetries.insert(flag(weights, "symmetric") != false);
    read_block(member(weights, "block_structure"), quantization);
    quantization.says_activation_order |= member(weights, "actorder") == "group";
    bits.insert(count(weights, "num_bits"));
    group_sizes.insert(count(weights, "group_size"));
  }
  if (symmetries.size() == 1 && !quantization.is_symmetric) quantization.is_symmetric = *symmetries.begin();
  quantization.bits = bits.size() == 2 ? *bits.rbegin() : 0;
  quantization.group_size = group_sizes.size() == 2 ? *group_sizes.rbegin() : 0;
  return quantization;
}

// By transformers' names.
std::optional<ActivationKind> kind_named(std::string_view function, bool gated) {
  using enum ActivationKind;
  if (function == "silu" || function == "swish") return gated ? swiglu : silu;
  if (function == "gelu_pytorch_tanh" || function == "gelu_new") return gated ? geglu : gelu;
  if (function == "gelu") return gated ? geglu_erf : gelu_erf;
  if (function == "relu") return gated ? reglu : relu;
  if (function == (gated ? "situ" : "relu2")) return gated ? situ : relu2;
  return std::nullopt;
}

float checked(const char* key, double value) {
  if (!(value >= 0 && value <= FLT_MAX)) throw bad_file("{} in config.json must be a number, 0 or more", key);
  return static_cast<float>(value);
}

// vLLM and SGLang go by the model's class, so some published folders have a model_type that no list has, or none.
void find_architecture(const Settings& settings, HubConfig& config) {
  config.model_type = settings.text("model_type").value_or("");
  config.family = find_family(&Family::hub, config.model_type);
  const json* classes = settings.find("architectures");
  if (config.family != nullptr || classes == nullptr || !classes->is_array() || classes->empty() ||
      !classes->front().is_string())
    return;
  config.family = find_family(&Family::classes, classes->front().get<std::string>());
  if (config.family != nullptr) config.model_type = classes->front().get<std::string>();
}

}  // namespace

Constant HubConfig::limit_of(int layer) const {
  if (!limits) return limit;
  return layer < std::ssize(*limits) ? (*limits)[layer] : NAN;
}

std::optional<int> HubConfig::experts_in(int layer) const {
  if (experts_by_layer.empty()) return experts;
  return layer < std::ssize(experts_by_layer) && experts_by_layer[layer] > 0 ? experts_by_layer[layer] : experts;
}

Activation HubConfig::activation(int layer) const {
  check_family(family, "model_type in config.json", model_type);
  Activation activation{family->activation, checked(limits ? "the list of limits" : "swiglu_limit",
                                                    limit_of(layer).value_or(family->hub_limit))};
  if (function) {
    const std::optional<ActivationKind> named = kind_named(*function, activation.gated());
    if (!named || (family->limit != Limit::never && named != ActivationKind::swiglu)) {
      throw unsupported("{} in {} is '{}', which '{}' is not known to have: state the experts' activation",
                        function_key, file, io::printable(*function), model_type);
    }
    if (family->limit == Limit::never) activation.kind = *named;
  }
  if (activation.limit != 0 && family->hub_limit == 0 && family->limit == Limit::never) {
    throw unsupported("{} has a swiglu_limit, which '{}' is not known to have: state the experts' activation", file,
                      model_type);
  }
  if (activation.kind == ActivationKind::situ) {
    if (!situ_gate_cap || !situ_up_cap)
      throw unsupported("config.json lacks the constants of SiTU, so the experts' activation must be stated");
    activation.alpha = checked("SiTU's cap on the gate", *situ_gate_cap);
    activation.limit = checked("SiTU's cap on up", *situ_up_cap);
  }
  if (activation.kind == ActivationKind::swiglu_oai) {
    if (activation.limit == 0) activation.limit = INFINITY;
    activation.alpha = checked("swiglu_alpha", alpha == 0 ? NAN : alpha.value_or(activation.alpha));
  }
  return activation;
}

HubConfig parse_hub_config(std::span<const std::byte> file) {
  const io::JsonDocument document = io::parse_json_object(file);
  const json& top = document.root;
  const Settings settings(top);
  HubConfig config;
  find_architecture(settings, config);
  if (config.family != nullptr && !config.family->hub_function.empty()) {
    config.function_key = config.family->hub_function;
    config.function = settings.text(config.function_key);
  }
  config.limit = settings.constant({"swiglu_limit"});
  for (const char* key : {"swiglu_limits", "expert_swiglu_limit_list"}) {
    const json* list = settings.find(key);
    if (list == nullptr || list->is_null()) continue;
    config.limits.emplace();
    if (!list->is_array()) continue;
    for (const json& limit : *list) config.limits->push_back(Settings::as_constant(limit));
  }
  config.alpha = settings.constant({"swiglu_alpha"});
  config.situ_gate_cap = settings.constant({"activation_situ_beta", "mlp_gate_softcap"});
  config.situ_up_cap = settings.constant({"activation_situ_linear_beta", "mlp_up_softcap"});
  config.asks_for_weight_on_input = settings.flag("moe_apply_router_weight_on_input").value_or(false);
  config.says_rows_are_halves = !settings.flag("inference_moe_w13_interleaved").value_or(true);
  config.has_zero_experts = settings.count({"zero_expert_num"}).has_value();
  const auto count_of = [](const Settings& level) {
    return level.count({"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"});
  };
  config.experts = count_of(settings);
  if (const json* blocks = settings.find("block_configs"); blocks != nullptr && blocks->is_array()) {
    for (const json& block : *blocks) config.experts_by_layer.push_back(count_of(Settings(block)).value_or(0));
  }
  config.top_k = settings.count({"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token",
                                 "moe_top_k", "moe_topk", "moe_k"});
  config.hidden_size =
      settings.count({"moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size"});
  config.quantization = read_quantization(settings.quantization());
  return config;
}

// Mistral's models all compute what Mixtral does, so the file names no architecture.
HubConfig parse_mistral_params(std::span<const std::byte> file) {
  const io::JsonDocument document = io::parse_json_object(file);
  const json& top = document.root;
  const Settings settings(top);
  const Settings moe(member(top, "moe"));
  HubConfig config;
  config.file = "params.json";
  config.model_type = "mixtral";
  config.family = find_family(&Family::hub, config.model_type);
  config.function_key = "activation";
  config.function = settings.text(config.function_key);
  config.limit =
      moe.find("swiglu_limit") != nullptr ? moe.constant({"swiglu_limit"}) : settings.constant({"swiglu_limit"});
  config.experts = moe.count({"num_experts"});
  config.top_k = moe.count({"num_experts_per_tok"});
  config.hidden_size = settings.count({"dim"});
  const json& own = member(top, "quantization");
  config.quantization = read_quantization(own.empty() ? member(top, "quantization_config") : own);
  return config;
}

Quantization parse_quantize_config(std::span<const std::byte> file) {
  return read_quantization(io::parse_json_object(file).root, "gptq");
}

}  // namespace hostmoe::checkpoint
