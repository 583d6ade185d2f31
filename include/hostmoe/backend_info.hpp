#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <optional>
#include <string>
#include <vector>

namespace hostmoe {

/// Where one worker runs.
struct WorkerInfo {
  int cpu = 0;                ///< The operating system's index.
  std::optional<int> node{};  ///< The OS index of the NUMA node that holds its weights, if it has a usable one.
};

/// What a backend has chosen on this machine.
struct BackendInfo {
  std::string isa{};
  std::string onednn_version{};
  std::vector<WorkerInfo> workers{};
  bool pinned = false;                  ///< Whether each worker stays on its CPU.
  std::vector<std::string> notes{};     ///< For people: which settings apply, and why workers go where they do.
  std::vector<std::string> warnings{};  ///< What the system refused, and what that costs.
};

}  // namespace hostmoe
