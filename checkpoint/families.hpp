// What a model's experts compute. Checkpoints do not say, or not all of it: it follows from the architecture.
#pragma once

#include <array>
#include <string_view>

#include "hostmoe/weights.hpp"

namespace hostmoe::checkpoint {

// Whether the activation has a limit, which the checkpoint then gives.
enum class Limit { never, perhaps, always };

struct Family {
  std::string_view gguf{};  // values of general.architecture, with blanks between
  std::string_view hub{};   // values of model_type in config.json, likewise
  ActivationKind activation = ActivationKind::swiglu;
  Limit limit = Limit::never;
  float hub_limit = 0;  // where config.json has none

  // The key that may name another function, if there is one. A family without a limit follows it.
  std::string_view hub_function = "hidden_act";

  // The merged tensor in which gate and up alternate row by row, by a part of its name.
  std::string_view alternating{};

  bool router_weight_on_input = false;
  bool router_has_further_ids = false;  // See Experts.

  // Why hostmoe does not compute these experts, if it does not.
  std::string_view refusal{};
};

inline constexpr std::array kFamilies = {
    Family{"afmoe arctic bailingmoe bailingmoe2 beam clover_moe cohere2moe dbrx deepseek deepseek2 deepseek2-ocr "
           "deepseek32 dots1 dots3note ernie4_5-moe exaone-moe flint glm-dsa glm4moe granite granite_swa granitehybrid "
           "granitemoe hunyuan-moe hy_v3 jamba k2-horizon kimi-linear kolibri1 laguna lfm2moe llada-moe llama "
           "llama-embed maion-coder mellum metis16 mimo2 minicpm minimax-01 minimax-m2 mistral-large4 mistral3 "
           "mistral4 olmoe phimoe qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe qwen4exp rnd1 xing4_0 zonos3",
           "afmoe axk1 axk2 beam cohere2_moe deepseek deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
           "dots3_note dots3_note_text ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe "
           "glm4v_moe_text Glm4vMoe_text glm_moe_dsa granitemoe granitemoe_swa granitemoehybrid granitemoeshared "
           "hunyuan_v1_moe hy_v3 jamba kimi_k2 kimi_linear kolibri1 kolibri1_1 laguna lara_mini longcat_flash mellum "
           "mimo_v2_flash minicpm5_moe minimax minimax_m1 minimax_m2 minimax_text_01 mistral4 mistral_large4_text "
           "mixtral olmoe param2moe phimoe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next "
           "qwen3_omni_moe_text qwen3_vl_moe qwen3_vl_moe_text qwen4_exp_text qwen4_moe_text sarvam_mla sarvam_moe "
           "solar_open unlimited_ocr unlimited_ocr_text"},
    Family{.hub = "aria_text lfm2_moe", .hub_function = ""},
    Family{.hub = "jetmoe", .hub_function = "activation_function"},
    Family{.hub = "inkling_text", .alternating = "w13"},
    Family{.gguf = "llama4", .hub = "llama4 llama4_text", .router_weight_on_input = true},
    Family{.gguf = "zaya1", .hub = "zaya", .router_has_further_ids = true},

    Family{"deepseek4 deepseek41 dflash maple", "deepseek_v4", ActivationKind::swiglu, Limit::always, 10},
    Family{"glm5-next hy_v4", "glm5_next glm5_next_text hy_v4 hy_v4_vl_text", ActivationKind::swiglu, Limit::perhaps,
           10},
    Family{"bailingmoe3", "bailing_hybrid", ActivationKind::swiglu_capped, Limit::perhaps},
    Family{"step35", "step3p5", ActivationKind::swiglu_capped, Limit::perhaps, 0, ""},
    Family{.gguf = "gpt-oss",
           .hub = "gpt_oss gpt_oss_puzzle",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = "",
           .alternating = "gate_up_proj"},
    Family{.gguf = "gptoss", .activation = ActivationKind::swiglu_oai, .alternating = "gate_up_exps"},  // Ollama's
    Family{.gguf = "minimax-m3",
           .hub = "minimax_m3_vl minimax_m3_vl_text openai_privacy_filter",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = ""},

    Family{.gguf = "gemma4 grok",
           .hub = "diffusion_gemma_text gemma4 gemma4_text",
           .activation = ActivationKind::geglu,
           .hub_function = "hidden_activation"},
    Family{.gguf = "inkling2 inkling2_loop kimi-k3 kimi-k31",
           .hub = "inkling2_loop_text inkling2_text",
           .activation = ActivationKind::situ,
           .hub_function = "",
           .alternating = "w13"},
    Family{.gguf = "smallthinker", .activation = ActivationKind::reglu},
    Family{.gguf = "nomic-bert-moe", .activation = ActivationKind::gelu},
    Family{.gguf = "nemotron_h nemotron_h_moe",
           .hub = "nemotron_h",
           .activation = ActivationKind::relu2,
           .hub_function = "mlp_hidden_act"},

    Family{.gguf = "muse-spark", .hub = "ergo muse_spark_text", .refusal = "it normalizes each expert's output"},
    Family{.gguf = "grovemoe", .refusal = "a second stack of experts follows the first in each layer"},
    Family{.hub = "ernie4_5_moe_vl ernie4_5_vl_moe_text",
           .refusal = "each layer has experts of two sizes, for text and for images"},
    Family{.hub = "nllb-moe switch_transformers",
           .refusal = "its encoder and its decoder both have experts, so a layer's number names two stacks"},
    Family{.hub = "dbrx", .refusal = "its safetensors have each stack as one flat matrix (its GGUF files are read)"},
};

// Family::gguf or Family::hub.
using FamilyNames = std::string_view Family::*;

// Null if there is none.
const Family* find_family(FamilyNames names, std::string_view architecture);

// Throws Error unless there is a family and it has no refusal. `key` is where the checkpoint names its architecture.
void check_family(const Family* family, std::string_view key, std::string_view architecture);

// Whether the rows of gate and up alternate in a merged tensor, rather than gate's coming first. Throws Error if that
// is in doubt. The family may be null.
bool rows_alternate(const Family* family, std::string_view tensor, bool has_bias);

}  // namespace hostmoe::checkpoint
