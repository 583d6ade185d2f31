// Finds the routed experts among a GGUF model's tensors.
#pragma once

#include "checkpoint/gguf/parts.hpp"
#include "checkpoint/model.hpp"

namespace hostmoe::checkpoint {

std::unique_ptr<Model> gguf_model(GgufParts parts);

}  // namespace hostmoe::checkpoint
