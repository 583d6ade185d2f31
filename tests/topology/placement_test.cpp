#include "topology/placement.hpp"

#include <fstream>

#include "tests/support/system.hpp"
#include "topology/id_list.hpp"
#include "topology/shares.hpp"

namespace hostmoe::test {
namespace {

using topology::Partition;
using topology::Placement;

Placement place(const std::string& machine, int threads = 0) {
  return topology::place_workers(topology::Topology(machine).cores(), {.threads = threads});
}

Placement place(const std::string& machine, const topology::PlacementRequest& request) {
  return topology::place_workers(topology::Topology(machine).cores(), request);
}

// Nodes of the given sizes, with CPUs numbered from 0.
std::vector<topology::Core> cores_in_nodes(std::initializer_list<int> sizes) {
  std::vector<topology::Core> cores;
  for (int node = 0; const int size : sizes) {
    for (int i = 0; i < size; ++i) cores.push_back({{static_cast<int>(cores.size())}, node});
    ++node;
  }
  return cores;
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

TEST(Placement, FewThreadsSpreadOverCachesThatSpanNodes) {
  EXPECT_EQ(cpus_of(place("pack:2 l3:1 group:4 [numa] core:4 pu:1", 4)), (std::vector{0, 4, 16, 20}));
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
    const std::vector<topology::RowRange> ranges = topology::split_rows(rows, 32, partitions);
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      EXPECT_EQ(ranges[i].first, next);
      EXPECT_NEAR(ranges[i].count, rows * partitions[i].workers / 256.0, 32);
      next += ranges[i].count;
    }
    EXPECT_EQ(next, (rows + 31) / 32 * 32);
  }
}

TEST(Placement, AQuotaRoundsDownAndIsNamed) {
  const Placement placement = place("pack:2 [numa] core:32 pu:1", {.cpu_quota = 7.65});
  EXPECT_EQ(nodes_of(placement), (Nodes{{0, 4}, {1, 3}}));
  EXPECT_EQ(count_mentions(placement.notes, "7 of 64 cores: the cgroup's quota is 7.65 CPUs"), 1);
  EXPECT_FALSE(placement.may_spin || placement.pinned);
  EXPECT_EQ(topology::format_ids(placement.seats.back().affinity), "32-63");
}

TEST(Placement, AQuotaIsSharedByRanksAndYieldsToAGivenCount) {
  const std::string machine = "core:16 pu:1";
  EXPECT_EQ(place(machine, {.cpu_quota = 0.25}).seats.size(), 1);
  EXPECT_EQ(place(machine, {.selection = {.rank = 1, .ranks = 2}, .cpu_quota = 8}).seats.size(), 4);
  EXPECT_EQ(place(machine, {.threads = 12, .cpu_quota = 8}).seats.size(), 12);
  EXPECT_TRUE(place(machine, {.threads = 7, .cpu_quota = 8}).may_spin);
  EXPECT_TRUE(place(machine, {.cpu_quota = 16}).may_spin);
  EXPECT_TRUE(place(machine, {.selection = {.cpus = {1, 2, 3}}, .cpu_quota = 2}).pinned);
}

TEST(Placement, ListsNarrowTheCores) {
  const std::string machine = "pack:3 [numa(indexes=0,2,5)] core:2 pu:2";
  EXPECT_EQ(cpus_of(place(machine, {.selection = {.cpus = {11, 1, 2, 3, 1}}})), (std::vector{1, 2, 11}));
  EXPECT_EQ(nodes_of(place(machine, {.selection = {.nodes = {5, 0}}})), (Nodes{{0, 2}, {5, 2}}));
  EXPECT_EQ(cpus_of(place(machine, {.selection = {.cpus = {0, 4, 8}, .nodes = {2}}})), std::vector{4});
  EXPECT_TRUE(fails_with([&] { place(machine, {.selection = {.nodes = {1, 2}}}); }, {"node 1:", "0,2,5"}));
}

TEST(Placement, NoWorkerLeavesTheAllowedSet) {
  const std::vector<topology::Core> cores = {{{9}, 0}, {{11}, 0}, {{40}, 1}};
  EXPECT_EQ(cpus_of(topology::place_workers(cores, {.threads = 5})), (std::vector{9, 9, 11, 40, 40}));
  const Placement floating = topology::place_workers(cores, {.selection = {.nodes = {0}}, .pin = false});
  EXPECT_EQ(floating.seats[0].affinity, (std::vector{9, 11}));
  EXPECT_TRUE(fails_with(
      [&] {
        topology::place_workers(cores, {.selection = {.cpus = {9, 10}}});
      },
      {"CPU 10:", "9,11,40"}));
}

TEST(Placement, RanksGetDisjointCoresThatAddUp) {
  const std::vector<topology::Core> cores = cores_in_nodes({43, 43, 42, 43, 43, 42});
  for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 12, 31, 256}) {
    std::vector<int> all;
    for (int rank = 0; rank < ranks; ++rank) {
      const Placement placement = topology::place_workers(cores, {.selection = {.rank = rank, .ranks = ranks}});
      EXPECT_NEAR(placement.seats.size(), 256.0 / ranks, 1 + 64.0 / ranks);
      EXPECT_TRUE(6 % ranks != 0 || std::ssize(placement.partitions) == 6 / ranks) << "a rank straddles a node's edge";
      std::ranges::copy(cpus_of(placement), std::back_inserter(all));
    }
    EXPECT_EQ(all, topology::cpus_of(cores)) << ranks << " ranks";
  }
}

TEST(Placement, ARankKeepsToOneSocketWhenNodeIdsAlternate) {
  const std::string machine = "pack:2 group:2 [numa(indexes=0,2,1,3)] core:2 pu:1";
  EXPECT_EQ(nodes_of(place(machine, {.selection = {.rank = 1, .ranks = 2}})), (Nodes{{1, 2}, {3, 2}}));
}

TEST(Placement, RanksShareNoCoreThroughItsSiblingsAndMustExist) {
  const std::string machine = "core:2 pu:2(indexes=0,2,1,3)";
  EXPECT_EQ(cpus_of(place(machine, {.threads = 2, .selection = {.rank = 1, .ranks = 2}})), (std::vector{1, 3}));
  EXPECT_TRUE(fails_with([&] { place(machine, {.selection = {.rank = 2, .ranks = 2}}); }, {"no rank 2 of 2"}));
  EXPECT_TRUE(fails_with([&] { place(machine, {.selection = {.ranks = 3}}); }, {"3 ranks"}));
}

TEST(Placement, FastCoresComeFirstThenSlowOnesThenSiblings) {
  std::vector<topology::Core> cores;
  for (int cpu = 0; cpu < 12; ++cpu) cores.push_back({{cpu}, 0, cpu / 8, true});
  for (int cpu = 12; cpu < 28; cpu += 2) cores.push_back({{cpu, cpu + 1}, 0, 0, false});
  const auto chosen = [&](const topology::PlacementRequest& request) {
    return topology::format_ids(cpus_of(topology::place_workers(cores, request)));
  };
  EXPECT_EQ(chosen({.threads = 3}), "12,14,16");
  EXPECT_EQ(chosen({.threads = 10}), "0,8,12,14,16,18,20,22,24,26");
  EXPECT_EQ(chosen({.threads = 21}), "0-14,16,18,20,22,24,26");
  EXPECT_EQ(chosen({.selection = {.rank = 1, .ranks = 4}}), "3-5,16,18");
}

TEST(Placement, L2IsWhatTheWorstOffWorkersCoreHasForItself) {
  constexpr std::size_t kMiB = 1 << 20;
  EXPECT_EQ(place("l3:1 l2:4(size=2097152) core:1 pu:2").l2_bytes, 2 * kMiB);
  EXPECT_EQ(place("l3:1 l2:2(size=4194304) core:4 pu:2", 1).l2_bytes, kMiB);
  EXPECT_EQ(place("l2:2(size=4194304) pu:2").l2_bytes, 2 * kMiB);
  EXPECT_EQ(place("core:2 pu:1", 5).l2_bytes, topology::kAssumedL2Bytes);
  const std::vector<topology::Core> hybrid = {{{0}, 0, 0, true, kMiB}, {{1}, 0, 0, false, 3 * kMiB}};
  EXPECT_EQ(topology::place_workers(hybrid, {.threads = 1}).l2_bytes, 3 * kMiB);
  EXPECT_EQ(topology::place_workers(hybrid, {}).l2_bytes, kMiB);
}

// Two cores, each a kind of its own with one fact.
bool first_core_is_slow(const std::string& fact, const std::string& first, const std::string& second) {
  const TemporaryFile file("kinds.xml");
  const auto object = [](const std::string& type, int index, int cpus) {
    const std::string set = "\"0x" + std::to_string(cpus) + "\"";
    return "<object type=\"" + type + "\" os_index=\"" + std::to_string(index) + "\" cpuset=" + set +
           " complete_cpuset=" + set + R"( nodeset="0x1" complete_nodeset="0x1")";
  };
  const auto kind = [&](int cpus, const std::string& value) {
    return "<cpukind cpuset=\"0x" + std::to_string(cpus) + "\"><info name=\"" + fact + "\" value=\"" + value +
           "\"/></cpukind>";
  };
  std::ofstream(file.path()) << "<topology version=\"2.0\">" << object("Machine", 0, 3) << ">"
                             << object("NUMANode", 0, 3) << "/>" << object("PU", 0, 1) << "/>" << object("PU", 1, 2)
                             << "/></object>" << kind(1, first) << kind(2, second) << "</topology>\n";
  const topology::Topology machine(file.path());
  EXPECT_FALSE(machine.cores().at(1).slow);
  return machine.cores().at(0).slow;
}

TEST(Placement, EfficiencyCoresAreSlowButALowerTurboIsNot) {
  EXPECT_TRUE(first_core_is_slow("CoreType", "IntelAtom", "IntelCore"));
  EXPECT_TRUE(first_core_is_slow("FrequencyMaxMHz", "3300", "5100"));
  EXPECT_TRUE(first_core_is_slow("LinuxCapacity", "446", "1024"));
  EXPECT_FALSE(first_core_is_slow("FrequencyMaxMHz", "5250", "5750"));
}

TEST(Placement, CoresThatLinuxDoesNotListAsPerformanceCoresAreSlow) {
  const TemporaryFile root("hybrid");
  const std::filesystem::path folder = root.path() / "sys/devices/cpu_core";
  std::filesystem::create_directories(folder);
  const std::vector<topology::Core> plain = topology::Topology({}, root.path()).cores();
  std::vector<int> fast = topology::cpus_of(std::span(plain).subspan(1));
  fast.push_back(8191);  // The list must not be empty on a machine with one core.
  std::ofstream(folder / "cpus") << topology::format_ids(fast) << '\n';
  const std::vector<topology::Core> hybrid = topology::Topology({}, root.path()).cores();
  EXPECT_TRUE(hybrid.front().slow);
  for (std::size_t core = 1; core < plain.size(); ++core) EXPECT_EQ(hybrid[core].slow, plain[core].slow);
  EXPECT_FALSE(topology::Topology("core:2 pu:1", root.path()).cores().front().slow);
}

TEST(IdList, ReadsWhatItWritesAndNothingLooser) {
  EXPECT_EQ(topology::parse_ids("0-2, 08,70-70"), (std::vector{0, 1, 2, 8, 70}));
  EXPECT_EQ(topology::format_ids({70, 1, 0, 8, 2, 8}), "0-2,8,70");
  for (const char* text : {"", "1,", ",1", "3-1", "-1", "1-", "1-2-3", "a", "1 2", "0x3", "0-99999999"}) {
    EXPECT_TRUE(fails_with([&] { topology::parse_ids(text); }, {"not a list"})) << text;
  }
}

}  // namespace
}  // namespace hostmoe::test
