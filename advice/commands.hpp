// The command lines that run a model as it was planned.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "advice/rates.hpp"

namespace hostmoe::advice {

struct Command {
  std::string_view runtime;
  std::string line;  // It is quoted for a POSIX shell.
};

// What the user has asked for, which the commands must ask for again.
struct Wishes {
  const BackendOptions& backend;
  const LayerOptions& layer;
  std::string hub_name;  // If it is not empty, the runtime is to fetch the model by it.
};

inline constexpr std::string_view kPlaceholder = "MODEL.gguf";

// There is one for each runtime that can serve the model.
std::vector<Command> commands_for(const Subject& subject, const Machine& machine, const Fit& fit, const Rates& rates,
                                  const Wishes& wishes);

}  // namespace hostmoe::advice
