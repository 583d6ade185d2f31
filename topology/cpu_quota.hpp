// A container's limit on CPU time, which neither the affinity mask nor hwloc shows.
#pragma once

#include <filesystem>
#include <optional>

namespace hostmoe::topology {

// The tightest quota, in CPUs, of this process's cgroup and its parents, version 1 or 2. `root` holds proc and sys.
std::optional<double> read_cpu_quota(const std::filesystem::path& root = "/");

}  // namespace hostmoe::topology
