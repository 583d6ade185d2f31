#include "topology/cpu_quota.hpp"

#include <charconv>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace hostmoe::topology {
namespace {

using std::filesystem::path;

// A mounted hierarchy that may have the CPU controller.
struct Mount {
  path top_cgroup;  // a container sees only a subtree
  path folder;
  bool version_2;
};

bool lists_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

// The kernel writes blanks and backslashes in paths as a backslash and three octal digits.
path unescape(std::string text) {
  for (std::size_t at = text.find('\\'); at != std::string::npos && at + 4 <= text.size();
       at = text.find('\\', at + 1)) {
    unsigned char code = 0;
    std::from_chars(text.data() + at + 1, text.data() + at + 4, code, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

// A line reads: id parent device root folder options [tags] - type source options
std::vector<Mount> cpu_mounts(const path& root) {
  std::vector<Mount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string skipped, top_cgroup, folder, type, options;
    fields >> skipped >> skipped >> skipped >> top_cgroup >> folder;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type == "cgroup2" || (type == "cgroup" && lists_cpu(options))) {
      mounts.push_back({unescape(top_cgroup), root / unescape(folder).relative_path(), type == "cgroup2"});
    }
  }
  return mounts;
}

// A line reads id:controllers:cgroup, with no controllers for version 2.
path own_cgroup(const path& root, bool version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, cgroup;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, cgroup);) {
    if (version_2 ? controllers.empty() : lists_cpu(controllers)) return cgroup;
  }
  return {};
}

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
  for (const Mount& mount : cpu_mounts(root)) {
    const path below = own_cgroup(root, mount.version_2).lexically_relative(mount.top_cgroup);
    if (below.empty() || *below.begin() == "..") continue;
    path folder = mount.folder;
    for (const path& step : "." / below) {
      folder /= step;
      const std::optional<double> quota = quota_in(folder, mount.version_2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
    }
  }
  return tightest;
}

}  // namespace hostmoe::topology
