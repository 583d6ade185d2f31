// What a model's experts compute. Checkpoints do not say, or not all of it: it follows from the architecture.
#pragma once

#include <array>
#include <string_view>

#include "hostmoe/weights.hpp"

namespace hostmoe::checkpoint {

// Whether the activation has a limit, which the checkpoint then gives.
enum class Limit { never, perhaps, always };

struct Family {
  std::string_view gguf;  // values of general.architecture, with blanks between
  std::string_view hub;   // values of model_type in config.json, likewise
  ActivationKind activation = ActivationKind::swiglu;
  Limit limit = Limit::never;
  float hub_limit = 0;                           // where config.json has none
  std::string_view hub_function = "hidden_act";  // the key that could name another function, if there is one
  bool interleaved = false;                      // in safetensors, gate and up alternate row by row
  bool router_weight_on_input = false;
};

inline constexpr std::array kFamilies = {
    Family{"deepseek deepseek2 deepseek32", "deepseek deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2"},
    Family{"deepseek4", "deepseek_v4", ActivationKind::swiglu, Limit::always, 10},
    Family{.gguf = "gemma4",
           .hub = "gemma4_text",
           .activation = ActivationKind::geglu,
           .hub_function = "hidden_activation"},
    Family{"glm4moe glm-dsa", "glm4_moe glm4_moe_lite glm4v_moe_text Glm4vMoe_text glm_moe_dsa"},
    Family{"glm5-next", "glm5_next_text", ActivationKind::swiglu, Limit::perhaps, 10},
    Family{.gguf = "gpt-oss",
           .hub = "gpt_oss",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = "",
           .interleaved = true},
    Family{"granite granitehybrid granitemoe", "granitemoe granitemoehybrid granitemoeshared"},
    Family{"llama", "mixtral"},
    Family{.gguf = "llama4", .hub = "llama4_text", .router_weight_on_input = true},
    Family{"minimax-m2", "minimax minimax_text_01 minimax_m1 minimax_m2"},
    Family{.gguf = "minimax-m3",
           .hub = "minimax_m3_vl minimax_m3_vl_text",
           .activation = ActivationKind::swiglu_oai,
           .hub_limit = 7,
           .hub_function = ""},
    Family{.gguf = "nemotron_h_moe",
           .hub = "nemotron_h",
           .activation = ActivationKind::relu2,
           .hub_function = "mlp_hidden_act"},
    Family{"olmoe", "olmoe"},
    Family{"qwen2moe qwen3moe qwen3next qwen3vlmoe qwen35moe",
           "qwen2_moe qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_5_moe_text"},
    Family{"step35", "", ActivationKind::swiglu_capped, Limit::perhaps},
};

// Family::gguf or Family::hub.
using FamilyNames = std::string_view Family::*;

// Null if there is none.
const Family* find_family(FamilyNames names, std::string_view architecture);

// `key` is where the checkpoint names its architecture.
[[noreturn]] void refuse_architecture(FamilyNames names, std::string_view key, std::string_view architecture);

}  // namespace hostmoe::checkpoint
