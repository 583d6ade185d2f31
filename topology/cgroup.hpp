// Where a container's limits are written.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace hostmoe::topology {

struct Cgroup {
  std::filesystem::path folder;
  bool version_2;
};

// This process's cgroup and its parents, in each hierarchy that may have the controller. `root` holds proc and sys.
std::vector<Cgroup> own_cgroups(const std::string& controller, const std::filesystem::path& root);

}  // namespace hostmoe::topology
