#include "checkpoint/hub/dimensions.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "checkpoint/hub/settings.hpp"
#include "io/json.hpp"

namespace hostmoe::checkpoint {
namespace {

// The keys are those of transformers' families and of their published files. Mistral's come last in each list.
class DimensionReader {
 public:
  DimensionReader(const json& top, const HubConfig& config)
      : settings_(top), mistrals_(member(top, "moe")), config_(config) {}

  [[nodiscard]] Dimensions read() const {
    Dimensions sizes{.layers = layer_count(), .intermediate_size = static_cast<int>(intermediate_)};
    for (int layer = 0; layer < sizes.layers; ++layer) {
      const bool is_sparse = config_.experts_in(layer) && has_experts(layer);
      if (is_sparse) sizes.expert_layers.push_back(layer);
      const std::string kind = kind_of(layer);
      const bool is_only_mlp = kind == "moe" || kind == "mlp";
      if (!is_only_mlp)
        sizes.backbone_weights += blocks_ * (has_state(layer, kind) ? state_weights() : attention_weights());
      if (!is_only_mlp && !has_state(layer, kind)) add_context_of(layer, kind, sizes.context);
      if (is_sparse) sizes.backbone_weights += hidden_ * (config_.experts_in(layer).value_or(0) + 3 * shared_width());
      const bool has_mlp = has_lone_blocks() ? kind == "mlp" : !is_sparse || blocks_ > 1;
      if (has_mlp) sizes.backbone_weights += blocks_ * 3 * hidden_ * dense_width();
    }
    sizes.embedding_weights = hidden_ * count({"vocab_size"});
    sizes.backbone_weights += sizes.embedding_weights;
    sizes.ties_embedding = settings_.value("tie_word_embeddings") == true;
    sizes.has_draft_layers = count({"num_nextn_predict_layers"}) > 0;
    sizes.context.window = static_cast<int>(count({"sliding_window", "attention_chunk_size"}));
    sizes.longest_context = settings_.count({"max_position_embeddings", "max_seq_len"});
    return sizes;
  }

 private:
  // Under the first of the keys that has one. It is 0 if none has.
  [[nodiscard]] double count(std::initializer_list<std::string_view> keys, double otherwise = 0) const {
    const std::optional<int> found = settings_.count(keys) ? settings_.count(keys) : mistrals_.count(keys);
    return found ? *found : otherwise;
  }

  [[nodiscard]] int period(std::initializer_list<std::string_view> keys) const {
    return static_cast<int>(count(keys, 1));
  }

  // It is null unless the setting is a list that reaches the layer.
  [[nodiscard]] const json& entry(std::string_view key, std::size_t layer) const {
    static const json kNull;
    const json& list = settings_.value(key);
    return list.is_array() && layer < list.size() ? list[layer] : kNull;
  }

  [[nodiscard]] bool lists(std::string_view key, int layer) const {
    const json& list = settings_.value(key);
    return list.is_array() && std::count(list.begin(), list.end(), layer) > 0;
  }

  [[nodiscard]] std::string pattern() const { return settings_.text("hybrid_override_pattern").value_or(""); }

  // In Nemotron-H a layer has either attention, or a state, or an MLP, or experts.
  [[nodiscard]] bool has_lone_blocks() const {
    const json& kinds = settings_.value("layers_block_type");
    return !pattern().empty() || (kinds.is_array() && std::count(kinds.begin(), kinds.end(), "moe") > 0);
  }

  [[nodiscard]] int layer_count() const {
    const std::size_t listed = std::max(pattern().size(), settings_.value("layers_block_type").size());
    const double layers = count({"num_hidden_layers", "num_layers", "n_layers"}, static_cast<double>(listed));
    if (layers > kMaxLayers) throw unsupported("it states {} layers; the limit is {}", layers, kMaxLayers);
    return static_cast<int>(layers);
  }

  [[nodiscard]] std::string kind_of(std::size_t layer) const {
    if (const std::string letters = pattern(); layer < letters.size()) {
      const char letter = letters[layer];
      return letter == 'E' ? "moe" : letter == '-' ? "mlp" : letter == 'M' ? "mamba" : "";
    }
    for (const char* key : {"layers_block_type", "layer_types"}) {
      if (entry(key, layer).is_string()) return entry(key, layer).get<std::string>();
    }
    return "";
  }

  [[nodiscard]] bool has_experts(int layer) const {
    if (has_lone_blocks()) return kind_of(layer) == "moe";
    if (const json& kind = entry("mlp_layer_types", layer); kind.is_string()) return kind != "dense";
    if (const json& flag = entry("moe_layer_freq", layer); flag.is_number()) return flag != 0;
    if (settings_.value("moe_layers").is_array()) return lists("moe_layers", layer);
    if (const json& numbers = settings_.value("moe_layers_enum"); numbers.is_string())
      return ("," + numbers.get<std::string>() + ",").find(fmt::format(",{},", layer)) != std::string::npos;
    return layer >= count({"first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"}) &&
           layer <= count({"moe_layer_end_index"}, layer) && !lists("mlp_only_layers", layer) &&
           (layer + 1) % period({"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"}) == 0 &&
           layer % period({"moe_layer_freq", "expert_layer_period", "route_every_n"}) == count({"expert_layer_offset"});
  }

  // Such a layer keeps a state of a fixed size in place of keys and values.
  [[nodiscard]] bool has_state(int layer, std::string_view kind) const {
    if (!kind.empty()) return kind.starts_with("linear") || kind == "mamba" || kind == "conv";
    return (layer + 1) % period({"full_attention_interval"}) != 0 ||
           layer % period({"attn_layer_period"}) != count({"attn_layer_offset"});
  }

  // DeepSeek-V4's layers keep a window, and one entry for every few tokens before it.
  void add_context_of(int layer, const std::string& kind, ContextCost& context) const {
    const double bytes = 2 * blocks_ * cached_numbers();
    const json& listed = entry("compress_ratios", layer);
    const json& ratio = listed.is_number() ? listed : member(settings_.value("compress_rates"), kind);
    if (Settings::as_count(ratio) > 0) context.whole += bytes / Settings::as_count(ratio);
    const bool has_window =
        ratio.is_number() || kind.find("sliding") != std::string::npos || kind.starts_with("chunked");
    (has_window ? context.windowed : context.whole) += bytes;
  }

  // Unless its heads are stated, this takes Mamba's usual proportions.
  [[nodiscard]] double state_weights() const {
    const double keys = count({"linear_num_key_heads"}) * count({"linear_key_head_dim"});
    const double values = count({"linear_num_value_heads"}) * count({"linear_value_head_dim"});
    return hidden_ * (keys > 0 ? 2 * keys + 3 * values : 6 * hidden_);
  }

  [[nodiscard]] double cached_numbers() const {
    if (count({"o_lora_rank"}) > 0) return head_size_;  // Its keys are its values.
    if (latent_ > 0) return latent_ + count({"qk_rope_head_dim"});
    return count({"num_key_value_heads", "num_attention_groups", "n_kv_heads"}, heads_) *
           (head_size_ + count({"v_head_dim"}, head_size_));
  }

  [[nodiscard]] double attention_weights() const {
    const double width = heads_ * head_size_;
    if (const double rank = count({"o_lora_rank"}); rank > 0)
      return count({"q_lora_rank"}) * (hidden_ + width) + rank * (width + count({"o_groups"}) * hidden_);
    if (latent_ == 0) return hidden_ * (2 * width + cached_numbers());
    const double plain = count({"qk_nope_head_dim"});
    const double values = count({"v_head_dim"});
    const double queries = heads_ * (plain + count({"qk_rope_head_dim"}));
    const double query_rank = count({"q_lora_rank"});
    return (query_rank > 0 ? query_rank * (hidden_ + queries) : hidden_ * queries) + hidden_ * cached_numbers() +
           heads_ * (latent_ * (plain + values) + values * hidden_);
  }

  [[nodiscard]] double shared_width() const {
    return count({"shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size",
                  "share_expert_dim"},
                 intermediate_ * count({"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"},
                                       count({"intermediate_size_mlp"}) > 0 ? 1 : 0));
  }

  [[nodiscard]] double dense_width() const {
    return count(
        {"intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "ffn_hidden_size", "hidden_dim"});
  }

  Settings settings_;
  Settings mistrals_;
  const HubConfig& config_;
  double hidden_ = count({"hidden_size", "dim"});
  double intermediate_ = count({"moe_intermediate_size", "expert_ffn_hidden_size", "expert_intermediate_size",
                                "intermediate_size", "expert_hidden_dim"},
                               count({"hidden_dim"}));
  double heads_ = count({"num_attention_heads", "n_heads"}, 1);
  double head_size_ = count({"head_dim"}, hidden_ / heads_);
  double blocks_ = config_.has_zero_experts ? 2 : 1;  // LongCat's layer has attention and a dense MLP twice.
  double latent_ = count({"kv_lora_rank"});
};

Format float_format(const Settings& settings) {
  const json& name = settings.value("dtype").is_string() ? settings.value("dtype") : settings.value("torch_dtype");
  return name == "float32" ? Format::f32 : name == "float16" ? Format::f16 : Format::bf16;
}

// Each tool names the type of its codes in a place of its own. ModelOpt's older files have a second file for that.
std::string words_for_codes(const Settings& settings, const json& modelopt) {
  const json& config = settings.quantization();
  std::string words;
  const auto add = [&](const json& word) {
    words += word.is_string() ? lower_case(word.get<std::string>()) + " " : "";
  };
  add(settings.value("expert_dtype"));
  for (const char* key : {"quant_method", "quant_algo", "format", "data_type", "expert_dtype"})
    add(member(config, key));
  add(member(member(member(config, "global_quant_config"), "weight"), "dtype"));
  for (const json& group : member(config, "config_groups")) {
    const json& weights = member(group, "weights");
    if (member(weights, "type") != "float") continue;
    const json& size = member(weights, "group_size");
    add(fmt::format("{}fp{}",
                    size == 16   ? "nv"
                    : size == 32 ? "mx"
                                 : "",
                    Settings::as_count(member(weights, "num_bits"))));
  }
  add(member(member(modelopt, "quantization"), "quant_algo"));
  return words;
}

bool has_blocks(const json& config) {
  const json& groups = member(config, "config_groups");
  return !member(config, "weight_block_size").is_null() ||
         std::any_of(groups.begin(), groups.end(),
                     [](const json& group) { return !member(member(group, "weights"), "block_structure").is_null(); });
}

StatedEncoding encoding_in(const Settings& settings, const json& modelopt, const Quantization& quantization) {
  using kernels::CodeType;
  using kernels::ScaleType;
  const std::string words = words_for_codes(settings, modelopt);
  const auto says = [&](std::string_view word) { return words.find(word) != std::string::npos; };
  const auto fixed = [](std::string_view type, ScaleType scales) {
    return StatedEncoding{.scheme = kernels::fixed_scheme(type, scales, 0)};
  };
  if (says("nvfp4") || says("nv_fp")) return fixed("F4", ScaleType::e4m3);
  // DeepSeek-V4's "fp8" is of its other weights, unless its expert_dtype says the same.
  const bool is_deepseek_v4 = settings.text("model_type").value_or("").starts_with("deepseek_v4");
  const bool states_experts_type =
      !settings.value("expert_dtype").is_null() || !member(settings.quantization(), "expert_dtype").is_null();
  if (says("fp4") || (is_deepseek_v4 && says("fp8") && !states_experts_type)) return fixed("F4", ScaleType::e8m0);
  if (says("mxfp8")) return fixed("F8_E4M3", ScaleType::e8m0);
  if (says("fp8")) {
    if (!has_blocks(settings.quantization())) return {Format::fp8};
    const auto [rows, columns] = quantization.block;
    return {.scheme = {{.code_type = CodeType::e4m3, .bits = 8, .group_rows = rows, .group_columns = columns}}};
  }
  if (quantization.method.empty()) return {float_format(settings)};
  // Codes that are not packed into words take a byte each.
  const bool has_bytes = says("int8") || says("int-quantized");
  if (has_bytes && quantization.group_size == 0) return {Format::int8};
  if (quantization.bits < 2 || quantization.bits > 8 ||
      (quantization.method != "compressed-tensors" && quantization.gptq_format.empty())) {
    throw unsupported("with quant_method '{}', the settings do not show a format that hostmoe reads",
                      io::printable(quantization.method));
  }
  if (quantization.says_activation_order) throw unsupported(kActivationOrderRefusal);
  const Format floats = float_format(settings);
  const ScaleType scale_type = floats == Format::f32                                        ? ScaleType::f32
                               : floats == Format::f16 || !quantization.gptq_format.empty() ? ScaleType::f16
                                                                                            : ScaleType::bf16;
  return {.scheme = {{.code_type = CodeType::integer,
                      .bits = has_bytes ? 8 : quantization.bits,
                      .has_zero_points = quantization.is_symmetric != true,
                      .scale_type = scale_type,
                      .group_columns = quantization.group_size}}};
}

io::JsonDocument read_document(const std::filesystem::path& path) {
  const std::vector<std::byte> text = io::read_json_file(path);
  return naming_errors(path, [&] { return io::parse_json_object(text); });
}

}  // namespace

Dimensions read_dimensions(const HubFiles& files) {
  const io::JsonDocument document = read_document(files.paths.front());
  return naming_errors(files.paths.front(), [&] {
    Dimensions dimensions = DimensionReader(document.root, files.config).read();
    if (float_format(Settings(document.root)) == Format::f32) dimensions.float_bytes = sizeof(float);
    return dimensions;
  });
}

StatedEncoding read_stated_encoding(const HubFiles& files) {
  const std::filesystem::path second = files.paths.front().parent_path() / "hf_quant_config.json";
  std::error_code ignored;
  const io::JsonDocument modelopt = exists(second, ignored) ? read_document(second) : io::JsonDocument();
  const io::JsonDocument document = read_document(files.paths.front());
  // Mistral's params.json has a key of its own for FP8.
  if (!member(document.root, "quantization").empty() && files.config.file == "params.json") return {Format::fp8};
  return encoding_in(Settings(document.root), modelopt.root, files.config.quantization);
}

}  // namespace hostmoe::checkpoint
