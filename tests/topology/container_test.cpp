// What containers and launchers do to a process: quotas, narrow affinity, and refused system calls.
#include <sys/syscall.h>

#include <map>

#include "tests/support/system.hpp"
#include "topology/cpu_quota.hpp"
#include "topology/free_memory.hpp"

namespace hostmoe::test {
namespace {

using Files = std::map<std::string, std::string>;

template <class Read>
auto read_with(Read read, const Files& files) {
  const TemporaryFile root("root");
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text << '\n';
  }
  return read(root.path());
}

std::optional<double> quota_with(const Files& files) { return read_with(topology::read_cpu_quota, files); }

constexpr const char* kVersion2 = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";

TEST(FreeMemory, IsTheLeastThatTheSystemAndTheCgroupsHaveLeft) {
  Files files = {{"proc/meminfo", "MemFree: 1 kB\nMemAvailable: 10 kB"},
                 {"proc/self/mountinfo", kVersion2 + std::string("\n41 35 0:34 / /old ro - cgroup cgroup rw,memory")},
                 {"proc/self/cgroup", "4:memory:/\n0::/pod/app"},
                 {"sys/fs/cgroup/pod/app/memory.max", "max"},
                 {"sys/fs/cgroup/pod/app/memory.current", "5"}};
  EXPECT_EQ(read_with(topology::read_free_memory, files), 10240U);
  files.insert({{"sys/fs/cgroup/pod/memory.max", "9000"},
                {"sys/fs/cgroup/pod/memory.current", "8000"},
                {"sys/fs/cgroup/pod/memory.stat", "anon 3000\nfile 5000\ninactive_file 300\nactive_file 4000"}});
  EXPECT_EQ(read_with(topology::read_free_memory, files), 5300U);
  files.insert({{"old/memory.limit_in_bytes", "700"},
                {"old/memory.usage_in_bytes", "600"},
                {"old/memory.stat", "inactive_file 1\ntotal_inactive_file 50"}});
  EXPECT_EQ(read_with(topology::read_free_memory, files), 150U);
  EXPECT_EQ(read_with(topology::read_free_memory, {}), std::nullopt);
}

TEST(FreeMemory, CountsWhatZfsWouldGiveBack) {
  const auto with_cache_of = [](const std::string& size) {
    return read_with(
        topology::read_free_memory,
        {{"proc/meminfo", "MemAvailable: 10 kB"},
         {"proc/spl/kstat/zfs/arcstats",
          "9 1 0x01 147 39984 5 6\nname type data\nc_min 4 1000\nc_max 4 9000\nsize 4 " + size + "\nl2_size 4 7"}});
  };
  EXPECT_EQ(with_cache_of("6000"), 15240U);
  EXPECT_EQ(with_cache_of("600"), 10240U);
}

TEST(Quota, TheTightestOfACgroupAndItsParentsCounts) {
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", kVersion2},
                        {"proc/self/cgroup", "0::/pods/pod:1/app"},
                        {"sys/fs/cgroup/pods/cpu.max", "3200000 100000"},
                        {"sys/fs/cgroup/pods/pod:1/cpu.max", "765000 100000"},
                        {"sys/fs/cgroup/pods/pod:1/app/cpu.max", "max 100000"},
                        {"sys/fs/cgroup/pods/other/cpu.max", "1000 100000"}}),
            7.65);
}

TEST(Quota, ANamespaceShowsItAtTheTop) {
  EXPECT_EQ(
      quota_with(
          {{"proc/self/mountinfo", kVersion2}, {"proc/self/cgroup", "0::/"}, {"sys/fs/cgroup/cpu.max", "25000 50000"}}),
      0.5);
}

TEST(Quota, Version1MayMountASubtreeAndShareItsHierarchy) {
  EXPECT_EQ(quota_with({{"proc/self/mountinfo",
                         "40 35 0:33 /docker/a /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
                         "41 35 0:34 /docker/a\\040b /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"},
                        {"proc/self/cgroup", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a b/job\n0::/"},
                        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"},
                        {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"},
                        {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "250000"},
                        {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000"}}),
            2.5);
}

TEST(Quota, ThereIsNoneWhereNoneCanBeRead) {
  EXPECT_EQ(quota_with({}), std::nullopt);
  for (const auto& [cgroup, limit] : {std::pair("0::/", "max 100000"), std::pair("0::/", "5 0"),
                                      std::pair("0::/../elsewhere", "50000 100000"), std::pair("", "50000 100000")}) {
    EXPECT_EQ(quota_with(
                  {{"proc/self/mountinfo", kVersion2}, {"proc/self/cgroup", cgroup}, {"sys/fs/cgroup/cpu.max", limit}}),
              std::nullopt)
        << cgroup << ", " << limit;
  }
}

TEST(Pinning, WorkersAreWhereInfoSays) {
  const int last_cpu = affinity_of(0).back();
  for (const std::vector<int>& cpus : {affinity_of(0), {last_cpu}}) {
    const Backend backend({.cpus = cpus});
    Affinities reported;
    for (const WorkerInfo& worker : backend.info().workers) reported.insert({worker.cpu});
    EXPECT_TRUE(backend.info().pinned);
    EXPECT_EQ(worker_affinities(), reported);
    EXPECT_TRUE(cpus.size() > 1 || reported == Affinities{cpus});
  }
}

TEST(Pinning, UnpinnedWorkersKeepEveryCpuAndDoNotSpin) {
  const Backend backend({.threads = 2, .pin = false});
  EXPECT_FALSE(backend.info().pinned);
  EXPECT_EQ(worker_affinities(), (Affinities{affinity_of(0), affinity_of(0)}));
  EXPECT_EQ(count_mentions(backend.info().notes, "sleep at once"), 1);
}

// CTest runs this a second time with LLVM's OpenMP, which gives each thread that calls it an affinity of its own.
TEST(Pinning, OneDnnLeavesWorkersAndCallersWhereTheyAre) {
  const Shape shape{64, 64, 4, 2};
  Random random(1);
  const Experts experts = random_experts(shape, Format::f32, random);
  Backend backend;
  const Affinities pinned = worker_affinities();
  const Layer layer = backend.load(experts, {.kernels = Kernels::onednn});
  Workload work(shape, 64, random);
  Batch on_workers_only = work.batch();
  on_workers_only.background = true;
  layer.forward(on_workers_only);
  EXPECT_EQ(worker_affinities(), pinned);

  const auto keeps_its_cpu = [cpu = affinity_of(0).back()](auto action) {
    const std::jthread caller([&] {
      pin_this_thread(cpu);
      action();
      EXPECT_EQ(affinity_of(0), std::vector{cpu});
    });
  };
  keeps_its_cpu([&] { layer.forward(work.batch()); });
  keeps_its_cpu([] { (void)Backend({.threads = 1}); });
}

// Returns what a backend says of itself after right results from two layers. Each warning must also be logged once.
BackendInfo run_two_layers() {
  const Shape shape{64, 64, 4, 2};
  Random random(1);
  const Experts experts = random_experts(shape, Format::q8_0, random);
  std::vector<std::string> logged;
  Backend backend({.cpus = affinity_of(0), .log = [&](std::string_view message) { logged.emplace_back(message); }});
  for (int layer = 0; layer < 2; ++layer) {
    Workload work(shape, 3, random);
    backend.load(experts).forward(work.batch());
    EXPECT_LE(work.error(experts), 0.03);
  }
  EXPECT_EQ(logged, backend.info().warnings);
  return backend.info();
}

TEST(Refusal, OfMemoryBindingIsSurvivedAndReportedOnce) {
  for (const unsigned error : {EPERM, ENOSYS}) {
    with_calls_refused({SYS_mbind, SYS_set_mempolicy, SYS_get_mempolicy, SYS_move_pages}, error, [] {
      const BackendInfo info = run_two_layers();
      EXPECT_EQ(count_mentions(info.warnings, "cannot bind memory"), 1);
      EXPECT_TRUE(info.pinned);
    });
  }
}

TEST(Refusal, OfPinningIsSurvivedWithoutSpinning) {
  with_calls_refused({SYS_sched_setaffinity}, EPERM, [] {
    const BackendInfo info = run_two_layers();
    EXPECT_EQ(count_mentions(info.warnings, "cannot pin"), 1);
    EXPECT_EQ(count_mentions(info.notes, "sleep at once"), 1);
    EXPECT_FALSE(info.pinned);
    EXPECT_EQ(count_mentions(Backend({.pin = false}).info().warnings, "cannot pin"), 0);
  });
}

TEST(Refusal, IsReportedOnStandardErrorUnlessThereIsALog) {
  with_calls_refused({SYS_sched_setaffinity}, EPERM, [] {
    const auto printed_with = [](const BackendOptions& options) {
      testing::internal::CaptureStderr();
      const Backend backend(options);
      return testing::internal::GetCapturedStderr();
    };
    EXPECT_EQ(count_mentions({printed_with({})}, "hostmoe: warning: cannot pin"), 1);
    EXPECT_EQ(printed_with({.log = [](std::string_view) {}}), "");
  });
}

TEST(Refusal, OfThreadsIsAClearError) {
  with_calls_refused({SYS_clone, SYS_clone3}, EAGAIN,
                     [] { EXPECT_TRUE(fails_with([] { Backend({.threads = 3}); }, {"cannot start 3 worker"})); });
}

}  // namespace
}  // namespace hostmoe::test
