#include "topology/cpu_quota.hpp"

#include <fstream>

#include "topology/cgroup.hpp"

namespace hostmoe::topology {
namespace {

using std::filesystem::path;

// No limit is "max" in version 2 and -1 in version 1.
std::optional<double> quota_in(const path& folder, bool version_2) {
  long long quota = 0;
  long long period = 0;
  if (version_2) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

std::optional<double> read_cpu_quota(const path& root) {
  std::optional<double> tightest;
  for (const Cgroup& group : own_cgroups("cpu", root)) {
    const std::optional<double> quota = quota_in(group.folder, group.version_2);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

}  // namespace hostmoe::topology
