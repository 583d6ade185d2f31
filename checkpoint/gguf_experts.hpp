// Finds a layer's routed experts among a GGUF model's tensors. Errors name a file only if the model has several.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/gguf.hpp"
#include "hostmoe/weights.hpp"
#include "io/file.hpp"

namespace hostmoe::checkpoint {

struct MappedPart {
  std::string name;
  io::Mapping mapping;
};

std::vector<int> expert_layers(const GgufHeader& header);

std::optional<int> experts_per_token(const GgufHeader& header);

// The result owns the parts. Whatever could change the layer's output is either applied or refused.
Experts describe_experts(const GgufHeader& header, std::vector<MappedPart> parts, int layer,
                         const std::optional<Activation>& activation);

}  // namespace hostmoe::checkpoint
