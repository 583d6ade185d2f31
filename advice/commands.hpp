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

  // If they are not empty, the runtime is to fetch the model from that repository, and that GGUF file of it.
  std::string hub_name;
  std::string hub_file;
};

inline constexpr std::string_view kPlaceholder = "MODEL.gguf";

// There is one for each runtime that can serve the model. Without rates, llama.cpp keeps its own way with prompts.
std::vector<Command> commands_for(const Subject& subject, const Machine& machine, const Fit& fit,
                                  const std::optional<Rates>& rates, const Wishes& wishes);

}  // namespace hostmoe::advice
