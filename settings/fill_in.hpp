// Lets the environment stand in for a program's options, since most users reach hostmoe through a runtime that passes
// none. One rule holds for all of them: a variable fills in what the program has left at its default.
#pragma once

#include <string>
#include <vector>

#include "hostmoe/options.hpp"

namespace hostmoe::settings {

template <class Options>
struct Filled {
  Options options;
  std::vector<std::string> notes{};  // These tell the user which variables had an effect, and why another had none.
};

// Why the environment may not have a load do each of these things. They are null if it may.
struct Obstacles {
  const char* to_in_place = nullptr;
  const char* to_quantizing = nullptr;
};

// Both throw Error, naming the variable, for a value that they cannot read. The layer's options that come back are
// final: filling them in again changes nothing.
Filled<BackendOptions> fill_in(const BackendOptions& given);
Filled<LayerOptions> fill_in(const LayerOptions& given, Obstacles obstacles = {});

}  // namespace hostmoe::settings
