// The one hostmoe backend that all models in the process share, and what the environment says about it.
#pragma once

#include <memory>
#include <string>

#include "hostmoe/hostmoe.hpp"

namespace hostmoe::llama {

struct Workers {
  Backend backend;
  LayerOptions packing;

  // They start with the first weights, and stop when the last are freed. Throws Error for a bad setting.
  static std::shared_ptr<Workers> shared();
};

// To ggml's log, or with HOSTMOE_VERBOSE to stderr: llama.cpp hides such lines, and may lose its last ones at exit.
void inform(const std::string& message);

}  // namespace hostmoe::llama
