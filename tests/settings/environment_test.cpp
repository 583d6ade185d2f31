// The environment variables that stand in for options, and the settings that they reach.
#include "settings/environment.hpp"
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
       {"HOSTMOE_THREADS", "HOSTMOE_CPUS", "HOSTMOE_NODES", "HOSTMOE_HUGE_PAGES", "HOSTMOE_PREFETCH", "HOSTMOE_HANDOFF",
        "HOSTMOE_LAYOUT", "HOSTMOE_PRECISE", "HOSTMOE_QUANTIZE", "HOSTMOE_KERNELS"}) {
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

TEST(Environment, TakesWhatUsersType) {
  for (const auto& [name, typed, meant] :
       std::vector<std::array<const char*, 3>>{{"HOSTMOE_LAYOUT", " In-Place\r", "in_place"},
                                               {"HOSTMOE_LAYOUT_BUDGET", "1.5 GB", "1500000000"},
                                               {"HOSTMOE_LAYOUT_BUDGET", "3g", "3221225472"},
                                               {"HOSTMOE_LAYOUT_BUDGET", "0", "0"},
                                               {"HOSTMOE_KERNELS", "auto", "automatic"},
                                               {"HOSTMOE_KERNELS", "oneDNN", "onednn"},
                                               {"HOSTMOE_PRECISE", "True", "1"},
                                               {"HOSTMOE_HUGE_PAGES", "off", "0"},
                                               {"HOSTMOE_THREADS", "008 ", "8"},
                                               {"HOSTMOE_CPUS", "3, 1-2\r", "1-3"},
                                               {"HOSTMOE_ISA", "AVX512-VNNI", "avx512_vnni"},
                                               {"HOSTMOE_VLLM", "2", "1"},
                                               {"HOSTMOE_SGLANG", "false", "0"},
                                               {"HOSTMOE_CHECK_MEMORY", "0\r", "0"},
                                               {"HOSTMOE_WATCH", "/My-Folder/a b\r", "/My-Folder/a b"},
                                               {"HOSTMOE_QUANTIZE", " \r", "unset"}}) {
    const Variable variable(name, typed);
    EXPECT_EQ(settings::read(name).value_or("unset"), meant) << name;
  }
  for (const char* size : {"4", "-1GB", "GB", "nanGB", "1e30GB", "1,5GB", "4 pages"}) {
    const Variable budget("HOSTMOE_LAYOUT_BUDGET", size);
    EXPECT_TRUE(fails_with([] { const Backend backend; }, {"HOSTMOE_LAYOUT_BUDGET", "such as 8GB"})) << size;
  }
  const Variable too_many("HOSTMOE_THREADS", "4097");
  EXPECT_TRUE(fails_with([] { settings::read("HOSTMOE_THREADS"); }, {"up to 4096"}));
}

// A name is reported once in a process, so a repetition of the test must use new ones.
TEST(Environment, AMisspeltNameGetsOneWarningWithTheNearestName) {
  static int repetitions = 0;
  const std::string suffix = std::to_string(repetitions++);
  const auto warnings_about = [&](const std::string& stem) {
    const std::string name = stem + suffix;
    const Variable variable(name.c_str(), "1");
    std::string said;
    const auto log = [&](std::string_view line) { said += line.starts_with(name) ? line.substr(name.size()) : ""; };
    for (int backends = 0; backends < 2; ++backends) Backend({.threads = 1, .log = log}).shut_down();
    return said;
  };
  const std::string unknown = " is not a setting of hostmoe, and has no effect";
  EXPECT_EQ(warnings_about("HOSTMOE_THREAD"), unknown + ": did you mean HOSTMOE_THREADS?");
  EXPECT_EQ(warnings_about("HOSTMOE_NUM_THREADS"), unknown + ": did you mean HOSTMOE_THREADS?");
  EXPECT_EQ(warnings_about("HOSTMOE_PRECISION"), unknown + ": did you mean HOSTMOE_PRECISE?");
  EXPECT_EQ(warnings_about("HOSTMOE_layout"), unknown + ": did you mean HOSTMOE_LAYOUT?");
  EXPECT_EQ(warnings_about("HOSTMOE_BANANA"), unknown);
  for (const char* other :
       {"HOSTMOE_SERVICE_HOST", "HOSTMOE_PORT_80_TCP", "HOSTMOE_VLLM_SERVICE_PORT", "HOSTMOE_SOAK_JOBS", "HOSTMOEN"})
    EXPECT_EQ(warnings_about(other), "") << other;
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
