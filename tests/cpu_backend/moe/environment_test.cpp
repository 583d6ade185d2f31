// The environment variables that stand in for options, and the settings that they reach.
#include "cpu_backend/moe/loaded_layer.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

std::vector<int> cpus_with(BackendOptions options) {
  options.topology = "pack:2 [numa] core:4 pu:1";
  std::vector<int> cpus;
  for (const WorkerInfo& worker : Backend(options).info().workers) cpus.push_back(worker.cpu);
  return cpus;
}

TEST(Environment, PlacesTheWorkersUnlessTheOptionsDo) {
  const Variable nodes("HOSTMOE_NODES", "1");
  EXPECT_EQ(cpus_with({}), (std::vector{4, 5, 6, 7}));
  const Variable cpus("HOSTMOE_CPUS", "2-6");
  EXPECT_EQ(cpus_with({}), (std::vector{4, 5, 6}));
  EXPECT_EQ(cpus_with({.cpus = {1}}), (std::vector{1}));
  EXPECT_EQ(cpus_with({.nodes = {0}}), (std::vector{0, 1, 2, 3}));
  const Variable threads("HOSTMOE_THREADS", "2");
  EXPECT_EQ(cpus_with({}), (std::vector{4, 5}));
  EXPECT_EQ(cpus_with({.threads = 1}), (std::vector{4}));
}

TEST(Environment, ABadValueNamesItsVariableAndAnEmptyOneIsIgnored) {
  for (const char* name :
       {"HOSTMOE_THREADS", "HOSTMOE_CPUS", "HOSTMOE_NODES", "HOSTMOE_HUGE_PAGES", "HOSTMOE_PREFETCH"}) {
    for (const char* value : {"many", "-1", "3x"}) {
      const Variable bad(name, value);
      EXPECT_TRUE(fails_with([] { cpus_with({}); }, {name, value}));
    }
    const Variable empty(name, "");
    EXPECT_EQ(cpus_with({}).size(), 8);
  }
  const Variable absent("HOSTMOE_CPUS", "9");
  EXPECT_TRUE(fails_with([] { cpus_with({}); }, {"CPU 9", "HOSTMOE_CPUS=9"}));
}

// The kernel's own record of what was asked for the mapping: "hg" for huge pages, and "nh" for none.
std::string flags_of_weights(const BackendOptions& options) {
  Random random(1);
  moe::Engine engine(options);
  const moe::LoadedLayer layer(engine, random_experts({64, 64, 2, 1}, Format::q8_0, random), {});
  const auto address = reinterpret_cast<std::uintptr_t>(layer.weights().memory().front().data());
  std::ifstream maps("/proc/self/smaps");
  bool found = false;
  for (std::string line; std::getline(maps, line);) {
    char* rest = nullptr;
    const std::uintptr_t start = std::strtoull(line.c_str(), &rest, 16);
    if (*rest == '-') found = start <= address && address < std::strtoull(rest + 1, nullptr, 16);
    if (found && line.starts_with("VmFlags")) return line;
  }
  return "";
}

TEST(Environment, HugePagesCanBeTurnedOff) {
  if (!std::filesystem::exists("/sys/kernel/mm/transparent_hugepage")) GTEST_SKIP() << "this kernel has none";
  EXPECT_NE(flags_of_weights({}).find(" hg"), std::string::npos);
  EXPECT_NE(flags_of_weights({.huge_pages = false}).find(" nh"), std::string::npos);
  const Variable off("HOSTMOE_HUGE_PAGES", "0");
  EXPECT_NE(flags_of_weights({}).find(" nh"), std::string::npos);
}

TEST(Tuning, FollowsTheCoresAndNotOnlyTheTier) {
  using enum kernels::Prefetch;
  kernels::KernelTable wide = *kernels::built_tables().front();
  kernels::KernelTable narrow = wide;
  wide.lanes = 16;
  narrow.lanes = 8;
  EXPECT_EQ(kernels::choose_tuning(wide, {.intel = true}).prefetch, eight_streams);
  EXPECT_EQ(kernels::choose_tuning(wide, {.amd = true}).prefetch, two_streams);
  EXPECT_EQ(kernels::choose_tuning(narrow, {.intel = true}).prefetch, two_streams);
  EXPECT_EQ(kernels::choose_tuning(wide, {}).prefetch, two_streams);
  EXPECT_EQ(kernels::choose_tuning(wide, {.amd = true, .zen5_or_later = true}).prefetch, one_stream);
  EXPECT_EQ(kernels::choose_tuning(narrow, {.amd = true, .zen5_or_later = true}).prefetch, two_streams);
  {
    const Variable choice("HOSTMOE_PREFETCH", "1");
    EXPECT_EQ(kernels::choose_tuning(wide, {.intel = true}).prefetch, one_stream);
  }
  {
    const Variable choice("HOSTMOE_PREFETCH", "2");
    EXPECT_EQ(kernels::choose_tuning(wide, {.intel = true}).prefetch, two_streams);
  }
  const Variable choice("HOSTMOE_PREFETCH", "8");
  EXPECT_EQ(kernels::choose_tuning(wide, {.amd = true}).prefetch, eight_streams);
  EXPECT_EQ(kernels::choose_tuning(narrow, {.amd = true}).prefetch, two_streams);
  EXPECT_EQ(count_mentions(Backend().info().notes, "weights are prefetched in"), 1);
}

}  // namespace
}  // namespace hostmoe::test
