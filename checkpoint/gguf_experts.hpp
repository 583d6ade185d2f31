// Finds a layer's routed experts among a GGUF file's tensors. Errors do not name the file.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/gguf.hpp"
#include "hostmoe/weights.hpp"

namespace hostmoe::checkpoint {

std::vector<int> expert_layers(const GgufHeader& header);

std::optional<int> experts_per_token(const GgufHeader& header);

// Refuses whatever would make plain SwiGLU over the three projections the wrong answer.
Experts describe_experts(const GgufHeader& header, std::span<const std::byte> file, int layer);

}  // namespace hostmoe::checkpoint
