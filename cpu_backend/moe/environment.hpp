// The environment variables that stand in for a backend's options, for users whose runtime passes none.
#pragma once

#include "hostmoe/backend.hpp"

namespace hostmoe::moe {

struct Settings {
  BackendOptions options;
  std::vector<std::string> notes{};  // These name the variables that had an effect.
};

// Fills in what the options leave at its default. Throws Error, naming the variable, for a value that it cannot read.
Settings with_environment(const BackendOptions& options);

}  // namespace hostmoe::moe
