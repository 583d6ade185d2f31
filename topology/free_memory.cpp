#include "topology/free_memory.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <string_view>

#include "topology/cgroup.hpp"

namespace hostmoe::topology {
namespace {

using Bytes = std::optional<std::uint64_t>;

// The number after that word, or the file's first. So many others come before it.
Bytes number_in(const std::filesystem::path& path, std::string_view key = {}, int others = 0) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::uint64_t number = 0;
  for (; others > 0; --others) file >> number;
  return file >> number ? Bytes(number) : std::nullopt;
}

// ZFS gives its cache back down to a minimum, but the kernel does not count that as available. Each line of its
// statistics has a name, a type and a value.
std::uint64_t reclaimable_from_zfs(const std::filesystem::path& root) {
  const std::filesystem::path statistics = root / "proc/spl/kstat/zfs/arcstats";
  const std::uint64_t size = number_in(statistics, "size", 1).value_or(0);
  return size - std::min(size, number_in(statistics, "c_min", 1).value_or(0));
}

Bytes left_in(const Cgroup& group) {
  const Bytes limit = number_in(group.folder / (group.version_2 ? "memory.max" : "memory.limit_in_bytes"));
  Bytes used = number_in(group.folder / (group.version_2 ? "memory.current" : "memory.usage_in_bytes"));
  if (!limit || !used) return std::nullopt;
  for (const std::string cache : {"active_file", "inactive_file", "slab_reclaimable"}) {
    *used -= std::min(*used,
                      number_in(group.folder / "memory.stat", group.version_2 ? cache : "total_" + cache).value_or(0));
  }
  return *limit - std::min(*limit, *used);
}

}  // namespace

Bytes read_free_memory(const std::filesystem::path& root) {
  Bytes least = number_in(root / "proc/meminfo", "MemAvailable:");
  if (least) *least = *least * 1024 + reclaimable_from_zfs(root);
  for (const Cgroup& group : own_cgroups("memory", root)) {
    if (const Bytes left = left_in(group); left && (!least || *left < *least)) least = left;
  }
  return least;
}

Bytes read_free_memory_on(int node, const std::filesystem::path& root) {
  const auto path = root / "sys/devices/system/node" / ("node" + std::to_string(node)) / "meminfo";
  const Bytes total = number_in(path, "MemTotal:");
  if (!total) return std::nullopt;
  std::uint64_t kilobytes = 0;
  for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):"})
    kilobytes += number_in(path, key).value_or(0);
  constexpr int kReserveShare = 50;  // The kernel's watermarks are below 2% on nodes of a gigabyte or more.
  return 1024 * (kilobytes - std::min(kilobytes, *total / kReserveShare));
}

double read_free_addresses() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
    return std::numeric_limits<double>::infinity();
  return static_cast<double>(limit.rlim_cur) -
         1024 * static_cast<double>(number_in("/proc/self/status", "VmSize:").value_or(0));
}

std::uint64_t read_peak_resident_bytes() { return 1024 * number_in("/proc/self/status", "VmHWM:").value_or(0); }

}  // namespace hostmoe::topology
