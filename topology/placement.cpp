#include "topology/placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "hostmoe/error.hpp"

namespace hostmoe::topology {
namespace {

// Reorders cores so that those with different keys take turns.
template <class Key>
void alternate_by(std::vector<const Core*>& cores, Key key) {
  std::map<decltype(key(*cores.front())), int> taken;
  std::map<const Core*, int> turn;
  for (const Core* core : cores) turn[core] = taken[key(*core)]++;
  std::stable_sort(cores.begin(), cores.end(), [&](const Core* a, const Core* b) { return turn[a] < turn[b]; });
}

struct Slot {
  const Core* core;
  int cpu;
};

// Every allowed CPU, in the order in which workers take them.
std::vector<Slot> slots_by_preference(std::span<const Core> cores) {
  std::vector<const Core*> order;
  std::size_t most_cpus = 0;
  for (const Core& core : cores) {
    order.push_back(&core);
    most_cpus = std::max(most_cpus, core.cpus.size());
  }
  alternate_by(order, [](const Core& core) { return std::pair(core.node, core.cache_domain); });
  alternate_by(order, [](const Core& core) { return core.node; });
  std::vector<Slot> slots;
  for (std::size_t sibling = 0; sibling < most_cpus; ++sibling) {
    for (const Core* core : order) {
      if (sibling < core->cpus.size()) slots.push_back({core, core->cpus[sibling]});
    }
  }
  return slots;
}

std::string explain_count(int asked, int cores, int cpus) {
  if (asked == 0) return fmt::format("one worker on each allowed physical core ({} cores, {} CPUs)", cores, cpus);
  if (asked < cores) return fmt::format("{} of {} cores, as asked, spread over nodes and L3 caches", asked, cores);
  if (asked == cores) return fmt::format("all {} allowed cores, as asked", cores);
  if (asked <= cpus) return fmt::format("{} workers on {} cores, as asked: some share a core", asked, cores);
  return fmt::format("{} workers on {} CPUs, as asked: they share CPUs, so none spins while it waits", asked, cpus);
}

std::string explain_share(const Partition& partition, int workers) {
  const double percent = 100.0 * partition.workers / workers;
  const std::string home = partition.node ? fmt::format("node {}", *partition.node)
                                          : "memory chosen by the kernel (these CPUs have no allowed node)";
  return fmt::format("{:.0f}% of each matrix's rows in {}, beside {} of the workers", percent, home, partition.workers);
}

}  // namespace

Placement place_workers(std::span<const Core> cores, int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    throw Error(fmt::format("the thread count must be between 0 and {}, not {}", kMaxThreads, threads));
  }
  const std::vector<Slot> slots = slots_by_preference(cores);
  const int core_count = static_cast<int>(cores.size());
  const int workers = threads == 0 ? core_count : threads;

  std::map<std::optional<int>, std::vector<Slot>> by_node;
  for (int worker = 0; worker < workers; ++worker) {
    const Slot& slot = slots[worker % slots.size()];
    by_node[slot.core->node].push_back(slot);
  }

  Placement placement;
  placement.oversubscribed = std::cmp_greater(workers, slots.size());
  placement.notes.push_back(explain_count(threads, core_count, static_cast<int>(slots.size())));
  for (auto& [node, taken] : by_node) {
    std::sort(taken.begin(), taken.end(), [](const Slot& a, const Slot& b) { return a.cpu < b.cpu; });
    for (const Slot& slot : taken) {
      placement.seats.push_back({slot.cpu, static_cast<int>(placement.partitions.size()), slot.core->cpus});
    }
    placement.partitions.push_back({node, static_cast<int>(taken.size())});
    placement.notes.push_back(explain_share(placement.partitions.back(), workers));
  }
  return placement;
}

}  // namespace hostmoe::topology
