#include "topology/cgroup.hpp"

#include <charconv>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace hostmoe::topology {
namespace {

using std::filesystem::path;

// A mounted hierarchy that may have the controller.
struct Mount {
  path top_cgroup;  // a container sees only a subtree
  path folder;
  bool version_2;
};

bool lists(const std::string& controllers, const std::string& wanted) {
  return ("," + controllers + ",").find("," + wanted + ",") != std::string::npos;
}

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

// libc's getmntent reads only the shorter list of mounts, which lacks their roots.
// A line reads: id parent device root folder options [tags] - type source options
std::vector<Mount> mounts_of(const std::string& controller, const path& root) {
  std::vector<Mount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string skipped, top_cgroup, folder, type, options;
    fields >> skipped >> skipped >> skipped >> top_cgroup >> folder;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type == "cgroup2" || (type == "cgroup" && lists(options, controller))) {
      mounts.push_back({unescape(top_cgroup), root / unescape(folder).relative_path(), type == "cgroup2"});
    }
  }
  return mounts;
}

// A line reads id:controllers:cgroup, with no controllers for version 2.
path own_cgroup(const std::string& controller, const path& root, bool version_2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, cgroup;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, cgroup);) {
    if (version_2 ? controllers.empty() : lists(controllers, controller)) return cgroup;
  }
  return {};
}

}  // namespace

std::vector<Cgroup> own_cgroups(const std::string& controller, const path& root) {
  std::vector<Cgroup> groups;
  for (const Mount& mount : mounts_of(controller, root)) {
    const path below = own_cgroup(controller, root, mount.version_2).lexically_relative(mount.top_cgroup);
    if (below.empty() || *below.begin() == "..") continue;
    path folder = mount.folder;
    for (const path& step : "." / below) groups.push_back({folder /= step, mount.version_2});
  }
  return groups;
}

}  // namespace hostmoe::topology
