#pragma once

#include "checkpoint/backbone.hpp"
#include "checkpoint/gguf/header.hpp"

namespace hostmoe::checkpoint {

Backbone gguf_backbone(const GgufHeader& header);

}  // namespace hostmoe::checkpoint
