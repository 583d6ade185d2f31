#include "topology/selection.hpp"

#include <algorithm>
#include <iterator>
#include <map>

#include "base/errors.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::topology {
namespace {

bool contains(const std::vector<int>& ids, int id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

std::vector<int> missing_from(const std::vector<int>& available, std::vector<int> wanted) {
  std::erase_if(wanted, [&](int id) { return contains(available, id); });
  return wanted;
}

void keep_cpus(std::vector<Core>& cores, const std::vector<int>& cpus) {
  const std::vector<int> allowed = cpus_of(cores);
  if (const std::vector<int> missing = missing_from(allowed, cpus); !missing.empty()) {
    throw invalid_argument("cannot use CPU {}: this process may run only on {}", format_ids(missing),
                           format_ids(allowed));
  }
  for (Core& core : cores) std::erase_if(core.cpus, [&](int cpu) { return !contains(cpus, cpu); });
  std::erase_if(cores, [](const Core& core) { return core.cpus.empty(); });
}

void keep_nodes(std::vector<Core>& cores, const std::vector<int>& nodes) {
  std::vector<int> usable;
  for (const Core& core : cores) {
    if (core.node) usable.push_back(*core.node);
  }
  if (const std::vector<int> missing = missing_from(usable, nodes); !missing.empty()) {
    throw invalid_argument("cannot use node {}: the nodes that have usable CPUs are {}", format_ids(missing),
                           usable.empty() ? "none" : format_ids(usable));
  }
  std::erase_if(cores, [&](const Core& core) { return !core.node || !contains(nodes, *core.node); });
}

// Where a rank's cores begin: at an even share, or at a node's edge if one is near, so that no rank is left with a few
// cores of a neighbour's node.
int first_core_of(int rank, int ranks, std::span<const Core> cores) {
  constexpr int kSharePerSlack = 8;  // shares then differ from even by a quarter at most
  const int count = static_cast<int>(cores.size());
  const int even = count * rank / ranks;
  for (int distance = 0; distance <= count / ranks / kSharePerSlack; ++distance) {
    for (const int cut : {even - distance, even + distance}) {
      if (cut <= 0 || cut >= count || cores[cut - 1].node != cores[cut].node) return cut;
    }
  }
  return even;
}

void keep_share(std::vector<Core>& cores, int rank, int ranks) {
  if (ranks < 1 || rank < 0 || rank >= ranks)
    throw invalid_argument("there is no rank {} of {}: ranks count from 0", rank, ranks);
  if (ranks > std::ssize(cores))
    throw invalid_argument("{} ranks cannot each have a core of their own: there are {}", ranks, cores.size());
  // Nodes stay in the machine's order, since their ids may alternate between sockets.
  std::map<std::optional<int>, std::size_t> position;
  for (const Core& core : cores) position.emplace(core.node, position.size());
  std::stable_sort(cores.begin(), cores.end(),
                   [&](const Core& a, const Core& b) { return position[a.node] < position[b.node]; });
  // Each rank gets its part of the fast cores, if there are enough, and of the slow ones.
  auto slow = std::stable_partition(cores.begin(), cores.end(), [](const Core& core) { return !core.slow; });
  if (slow - cores.begin() < ranks) slow = cores.end();
  std::vector<Core> share;
  for (const std::span<const Core> kind : {std::span(cores.begin(), slow), std::span(slow, cores.end())}) {
    share.insert(share.end(), kind.begin() + first_core_of(rank, ranks, kind),
                 kind.begin() + first_core_of(rank + 1, ranks, kind));
  }
  cores = std::move(share);
}

}  // namespace

std::vector<Core> select_cores(std::span<const Core> allowed, const Selection& selection) {
  std::vector<Core> cores(allowed.begin(), allowed.end());
  if (!selection.cpus.empty()) keep_cpus(cores, selection.cpus);
  if (!selection.nodes.empty()) keep_nodes(cores, selection.nodes);
  keep_share(cores, selection.rank, selection.ranks);
  return cores;
}

std::vector<int> cpus_of(std::span<const Core> cores) {
  std::vector<int> cpus;
  for (const Core& core : cores) cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  return cpus;
}

}  // namespace hostmoe::topology
