// What a model's experts compute. Checkpoints do not say: it follows from the architecture.
#pragma once

#include <array>
#include <string_view>

#include "hostmoe/weights.hpp"

namespace hostmoe::checkpoint {

// Whether the file gives each layer a limit.
enum class Limit { never, perhaps, always };

struct Family {
  std::string_view architecture;  // general.architecture in GGUF
  ActivationKind activation = ActivationKind::swiglu;
  Limit limit = Limit::never;
  bool router_weight_on_input = false;
};

inline constexpr std::array kFamilies = {
    Family{"deepseek"},
    Family{"deepseek2"},
    Family{"deepseek32"},
    Family{.architecture = "deepseek4", .limit = Limit::always},
    Family{"gemma4", ActivationKind::geglu},
    Family{"glm-dsa"},
    Family{"glm4moe"},
    Family{.architecture = "glm5-next", .limit = Limit::perhaps},
    Family{"gpt-oss", ActivationKind::swiglu_oai},
    Family{"granite"},
    Family{"granitehybrid"},
    Family{"granitemoe"},
    Family{"llama"},
    Family{.architecture = "llama4", .router_weight_on_input = true},
    Family{"minimax-m2"},
    Family{"minimax-m3", ActivationKind::swiglu_oai},
    Family{"nemotron_h_moe", ActivationKind::relu2},
    Family{"olmoe"},
    Family{"qwen2moe"},
    Family{"qwen35moe"},
    Family{"qwen3moe"},
    Family{"qwen3next"},
    Family{"qwen3vlmoe"},
    Family{.architecture = "step35", .activation = ActivationKind::swiglu_capped, .limit = Limit::perhaps},
};

}  // namespace hostmoe::checkpoint
