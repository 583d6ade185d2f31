// The CPUs and memory nodes that this process may use, through hwloc.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

struct hwloc_topology;

namespace hostmoe::topology {

// All indices are the operating system's. They can be sparse, so none may index an array.
struct Core {
  std::vector<int> cpus;                  // its allowed hardware threads; never empty
  std::optional<int> node;                // the allowed memory node nearest to it
  int cache_domain = 0;                   // cores with the same value share an L3 cache
  bool slow = false;                      // an efficiency core of a hybrid CPU
  std::optional<std::size_t> l2_bytes{};  // its L2 cache, or its even share of one that several cores use
  std::size_t l3_bytes = 0;               // all of its L3 cache, if it has one whose size is known
};

class Topology {
 public:
  // An empty description means this machine; otherwise it is an hwloc XML file or synthetic description. `root`
  // holds the sys in which we look up what hwloc does not tell of this machine.
  explicit Topology(const std::string& description = {}, const std::filesystem::path& root = "/");

  [[nodiscard]] const std::vector<Core>& cores() const { return cores_; }

  // All L2 and L3 caches together.
  [[nodiscard]] std::size_t cache_bytes() const;

  // False for a description, where hwloc reports every binding as a success and does nothing.
  [[nodiscard]] bool is_this_machine() const;

  [[nodiscard]] std::error_code confine_this_thread(const std::vector<int>& cpus) const;

  // The node is a preference: when it is full, pages spill to another instead of the process being killed.
  [[nodiscard]] std::error_code bind_memory(void* address, std::size_t bytes, int node) const;

  // Moves the pages that have spilled to the node, which drops its page cache to make room. Those that do not fit stay
  // where they are.
  void move_memory(void* address, std::size_t bytes, int node) const;

  // False if there are several nodes, and the system does not tell which of them a page is on.
  [[nodiscard]] bool can_locate_memory() const;

  // The share of the pages that are on another node, from a sample. It is 0 if the system does not tell.
  [[nodiscard]] double remote_share(const std::byte* address, std::size_t bytes, int node) const;

 private:
  [[nodiscard]] bool has_several_nodes() const;

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> handle_;
  std::vector<Core> cores_;
};

}  // namespace hostmoe::topology
