#include "topology/placement.hpp"

#include <sched.h>

#include <fstream>
#include <set>

#include "cpu_backend/moe/packed_layer.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {
namespace {

using topology::Partition;
using topology::Placement;

Placement place(const std::string& machine, int threads = 0) {
  return topology::place_workers(topology::Topology(machine).cores(), {.threads = threads});
}

std::vector<int> cpus_of(const Placement& placement) {
  std::vector<int> cpus;
  for (const topology::Seat& seat : placement.seats) cpus.push_back(seat.cpu);
  return cpus;
}

std::vector<std::pair<int, int>> nodes_of(const Placement& placement) {
  std::vector<std::pair<int, int>> nodes;
  for (const Partition& partition : placement.partitions)
    nodes.emplace_back(partition.node.value_or(-1), partition.workers);
  return nodes;
}

using Nodes = std::vector<std::pair<int, int>>;

TEST(Placement, OneWorkerForEachPhysicalCoreHoweverSiblingsAreNumbered) {
  EXPECT_EQ(cpus_of(place("core:3 pu:2")), (std::vector{0, 2, 4}));
  EXPECT_EQ(cpus_of(place("core:3 pu:2(indexes=0,3,1,4,2,5)")), (std::vector{0, 1, 2}));
}

TEST(Placement, FewThreadsSpreadOverNodesThenCaches) {
  const std::string machine = "pack:2 [numa] l3:2 core:4 pu:1";
  EXPECT_EQ(cpus_of(place(machine, 2)), (std::vector{0, 8}));
  EXPECT_EQ(cpus_of(place(machine, 5)), (std::vector{0, 1, 4, 8, 12}));
}

TEST(Placement, ManyThreadsTakeSiblingsThenShare) {
  EXPECT_EQ(cpus_of(place("core:2 pu:2", 3)), (std::vector{0, 1, 2}));
  EXPECT_TRUE(place("core:2 pu:2", 4).may_spin);
  EXPECT_FALSE(place("core:2 pu:2", 5).may_spin);
}

TEST(Placement, SparseNodeIdsStayAsTheyAre) {
  EXPECT_EQ(nodes_of(place("pack:3 [numa(indexes=0,2,5)] core:2 pu:1")), (Nodes{{0, 2}, {2, 2}, {5, 2}}));
}

TEST(Placement, NodesThatShareCpusDoNotDoubleBookThem) {
  EXPECT_EQ(nodes_of(place("pack:2 [numa] [numa] l3:2 core:2 pu:2")), (Nodes{{0, 4}, {2, 4}}));
}

TEST(Placement, CoresWithoutANodeFormAPartitionOfTheirOwn) {
  const std::vector<topology::Core> cores = {{{9}, 4}, {{11}, std::nullopt}, {{40}, 4}};
  EXPECT_EQ(nodes_of(topology::place_workers(cores, {})), (Nodes{{-1, 1}, {4, 2}}));
}

TEST(Placement, BadRequestsAreNamed) {
  EXPECT_TRUE(fails_with([] { place("core:2 pu:1", -1); }, {"thread count", "-1"}));
  EXPECT_TRUE(fails_with([] { place("missing.xml"); }, {"missing.xml"}));
}

TEST(Placement, RowsAreSharedInProportionWithoutGaps) {
  const std::vector<Partition> partitions = {{0, 43}, {1, 43}, {2, 42}, {3, 43}, {4, 43}, {5, 42}};
  for (const int rows : {1, 640, 704, 1408, 2880}) {
    int next = 0;
    const std::vector<moe::RowRange> ranges = moe::split_rows(rows, 32, partitions);
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      EXPECT_EQ(ranges[i].first, next);
      EXPECT_NEAR(ranges[i].count, rows * partitions[i].workers / 256.0, 32);
      next += ranges[i].count;
    }
    EXPECT_EQ(next, (rows + 31) / 32 * 32);
  }
}

std::multiset<int> pinned_workers() {
  std::multiset<int> cpus;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    cpu_set_t set;
    if (!name.starts_with("hostmoe-") || sched_getaffinity(std::stoi(task.path().filename()), sizeof set, &set) != 0)
      continue;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &set)) cpus.insert(cpu);
    }
  }
  return cpus;
}

TEST(Placement, WorkersArePinnedWhereInfoSays) {
  const Backend backend;
  std::multiset<int> reported;
  for (const WorkerInfo& worker : backend.info().workers) reported.insert(worker.cpu);
  EXPECT_EQ(pinned_workers(), reported);
}

}  // namespace
}  // namespace hostmoe::test
