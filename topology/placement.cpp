#include "topology/placement.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/errors.hpp"
#include "topology/id_list.hpp"

namespace hostmoe::topology {
namespace {

using Turns = std::map<const Core*, int>;

// Numbers the cores that have the same key, in their present order.
template <class Key>
Turns turns_by(const std::vector<const Core*>& cores, Key key) {
  std::map<decltype(key(*cores.front())), int> taken;
  Turns turns;
  for (const Core* core : cores) turns[core] = taken[key(*core)]++;
  return turns;
}

// Fast cores first. Nodes take turns, and so do the L3 caches within a node, and those that span several.
void spread(std::vector<const Core*>& cores) {
  const Turns in_cache =
      turns_by(cores, [](const Core& core) { return std::tuple(core.slow, core.node, core.cache_domain); });
  std::stable_sort(cores.begin(), cores.end(), [&](auto a, auto b) { return in_cache.at(a) < in_cache.at(b); });
  const Turns in_node = turns_by(cores, [](const Core& core) { return std::tuple(core.slow, core.node); });
  const Turns in_round =
      turns_by(cores, [&](const Core& core) { return std::tuple(core.slow, in_node.at(&core), core.cache_domain); });
  const auto rank = [&](const Core* core) { return std::tuple(core->slow, in_node.at(core), in_round.at(core)); };
  std::stable_sort(cores.begin(), cores.end(), [&](auto a, auto b) { return rank(a) < rank(b); });
}

// A CPU that a worker could take.
struct Candidate {
  const Core* core;
  int cpu;
};

// Every allowed CPU, in the order in which workers take them.
std::vector<Candidate> cpus_by_preference(std::span<const Core> cores) {
  std::vector<const Core*> order;
  std::size_t most_cpus = 0;
  for (const Core& core : cores) {
    order.push_back(&core);
    most_cpus = std::max(most_cpus, core.cpus.size());
  }
  spread(order);
  std::vector<Candidate> candidates;
  for (std::size_t sibling = 0; sibling < most_cpus; ++sibling) {
    for (const Core* core : order) {
      if (sibling < core->cpus.size()) candidates.push_back({core, core->cpus[sibling]});
    }
  }
  return candidates;
}

std::string explain_count(int asked, int cores, int cpus) {
  if (asked == 0) return fmt::format("one worker on each allowed physical core ({} cores, {} CPUs)", cores, cpus);
  if (asked < cores) return fmt::format("{} of {} cores, as asked, spread over nodes and L3 caches", asked, cores);
  if (asked == cores) return fmt::format("all {} allowed cores, as asked", cores);
  if (asked <= cpus) return fmt::format("{} workers on {} cores, as asked: some share a core", asked, cores);
  return fmt::format("{} workers on {} CPUs, as asked: they share CPUs", asked, cpus);
}

std::string explain_share(const Partition& partition, int workers) {
  const double percent = 100.0 * partition.workers / workers;
  const std::string home = partition.node ? fmt::format("node {}", *partition.node)
                                          : "memory chosen by the kernel (these CPUs have no allowed node)";
  return fmt::format("{:.0f}% of each matrix's rows in {}, beside {} of the workers", percent, home, partition.workers);
}

// The rank's part of the quota, unless there are too few CPUs ever to reach it.
std::optional<double> quota_share(const PlacementRequest& request, std::size_t allowed_cpus) {
  if (!request.cpu_quota || *request.cpu_quota >= static_cast<double>(allowed_cpus)) return std::nullopt;
  return *request.cpu_quota / request.selection.ranks;
}

void seat_workers(Placement& placement, std::span<const Candidate> candidates, int workers) {
  std::map<std::optional<int>, std::vector<Candidate>> by_node;
  for (int worker = 0; worker < workers; ++worker) {
    const Candidate& candidate = candidates[worker % candidates.size()];
    by_node[candidate.core->node].push_back(candidate);
  }
  for (auto& [node, taken] : by_node) {
    std::sort(taken.begin(), taken.end(), [](const Candidate& a, const Candidate& b) {
      return std::pair(a.core->cache_domain, a.cpu) < std::pair(b.core->cache_domain, b.cpu);
    });
    for (const Candidate& candidate : taken) {
      placement.seats.push_back({candidate.cpu,
                                 static_cast<int>(placement.partitions.size()),
                                 candidate.core->cpus,
                                 {candidate.cpu},
                                 candidate.core->cache_domain,
                                 candidate.core->slow});
    }
    placement.partitions.push_back({node, static_cast<int>(taken.size())});
    placement.notes.push_back(explain_share(placement.partitions.back(), workers));
  }
}

std::size_t least_l2_bytes(std::span<const Candidate> taken) {
  const auto bytes = [](const Candidate& candidate) { return candidate.core->l2_bytes.value_or(kAssumedL2Bytes); };
  return bytes(std::ranges::min(taken, {}, bytes));
}

// A core has a right to an even part of its L3, since another rank may have the other cores. The workers also get the
// parts of selected cores that have no worker.
void share_caches(Placement& placement, std::span<const Core> allowed, std::span<const Core> selected) {
  struct Domain {
    std::size_t cores = 0;
    std::size_t workers = 0;
    std::size_t bytes = 0;
  };
  std::map<int, Domain> domains;
  for (const Core& core : allowed) ++domains[core.cache_domain].cores;
  for (const Seat& seat : placement.seats) ++domains[seat.cache_domain].workers;
  for (const Core& core : selected)
    domains[core.cache_domain].bytes += core.l3_bytes / domains[core.cache_domain].cores;
  for (Seat& seat : placement.seats)
    seat.cache_bytes = placement.l2_bytes + domains[seat.cache_domain].bytes / domains[seat.cache_domain].workers;
}

void float_within_nodes(Placement& placement, std::span<const Candidate> candidates) {
  for (Seat& seat : placement.seats) {
    seat.affinity.clear();
    for (const Candidate& candidate : candidates) {
      if (candidate.core->node == placement.partitions[seat.partition].node) seat.affinity.push_back(candidate.cpu);
    }
  }
}

}  // namespace

Placement place_workers(std::span<const Core> allowed, const PlacementRequest& request) {
  check_range("the thread count", request.threads, 0, kMaxThreads);
  const Selection& selection = request.selection;
  const std::vector<Core> cores = select_cores(allowed, selection);
  const std::vector<Candidate> candidates = cpus_by_preference(cores);
  const std::optional<double> quota = quota_share(request, cpus_of(allowed).size());
  const int core_count = static_cast<int>(cores.size());
  const int cpu_count = static_cast<int>(candidates.size());

  Placement placement;
  std::vector<std::string>& notes = placement.notes;
  if (!selection.is_everything()) {
    const std::string rank =
        selection.ranks > 1 ? fmt::format("rank {} of {} has ", selection.rank, selection.ranks) : "";
    notes.push_back(fmt::format("{}CPUs {}, as asked", rank, format_ids(cpus_of(cores))));
  }
  int workers = request.threads == 0 ? core_count : request.threads;
  if (request.threads == 0 && quota && *quota < core_count) {
    workers = std::max(static_cast<int>(*quota), 1);
    notes.push_back(fmt::format("{} of {} cores: the cgroup's quota is {:.4g} CPUs{}", workers, core_count, *quota,
                                selection.ranks > 1 ? " for each rank" : ""));
  } else {
    notes.push_back(explain_count(request.threads, core_count, cpu_count));
  }
  seat_workers(placement, candidates, workers);
  placement.l2_bytes = least_l2_bytes(std::span(candidates).first(std::min(workers, cpu_count)));
  share_caches(placement, allowed, cores);

  const bool rationed = quota && *quota < workers + 1;  // the runtime's own thread needs a CPU's time too
  if (rationed) notes.push_back(fmt::format("a quota of {:.4g} CPUs leaves no time to spare for spinning", *quota));
  if (!request.pin) {
    for (Seat& seat : placement.seats) seat.affinity = cpus_of(cores);
    notes.emplace_back("workers are not pinned, as asked");
  } else if (rationed && workers < core_count && selection.cpus.empty()) {
    float_within_nodes(placement, candidates);
    notes.emplace_back("workers move freely within their nodes, since other containers see the same CPUs");
  } else {
    placement.pinned = true;
  }
  placement.may_spin = placement.pinned && !rationed && workers <= cpu_count;
  return placement;
}

}  // namespace hostmoe::topology
