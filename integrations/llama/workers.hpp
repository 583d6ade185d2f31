// The one hostmoe backend that all models in the process share, and what the environment says about it.
#pragma once

#include <memory>

#include "hostmoe/hostmoe.hpp"

namespace hostmoe::llama {

struct Workers {
  Backend backend;
  LayerOptions packing;

  // They start with the first weights, and stop when the last are freed. Throws Error for a bad setting.
  static std::shared_ptr<Workers> shared();
};

}  // namespace hostmoe::llama
