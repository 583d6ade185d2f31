// Real binding, page locations and cgroups. scripts/test-numa runs it on emulated machines whose nodes 0, 1 and 2 have
// CPUs 0-1, 2-3 and 4-5, and whose node 3 has only memory. Each node has 512 MB.
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <map>
#include <numeric>
#include <thread>

#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "tests/support/system.hpp"
#include "topology/paging.hpp"

namespace hostmoe::test {
namespace {

constexpr Shape kShape{768, 384, 8, 2};
using Seats = std::vector<std::pair<int, int>>;

// What Docker's default profile refuses to a container with CAP_SYS_NICE, and to one without.
const std::vector<unsigned> kRefusedWithCapability = {SYS_move_pages, SYS_migrate_pages};
const std::vector<unsigned> kRefusedByDefault = {SYS_move_pages, SYS_migrate_pages, SYS_mbind, SYS_get_mempolicy,
                                                 SYS_set_mempolicy};

// As the kernel reports it, for each node.
std::map<int, std::size_t> pages_by_node(const auto& memory) {
  std::vector<void*> pages;
  for (std::size_t at = 0; at < memory.size(); at += sysconf(_SC_PAGESIZE)) pages.push_back(memory.data() + at);
  std::vector<int> nodes(pages.size());
  EXPECT_EQ(syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, nodes.data(), 0), 0);
  std::map<int, std::size_t> counts;
  for (const int node : nodes) ++counts[node];
  return counts;
}

// The CPU and node on which each worker finds itself. They must be those that the backend reports.
Seats real_seats(BackendOptions options) {
  std::array<std::pair<int, int>, 8> found{};
  options.on_worker_start = [&](int worker) {
    unsigned cpu = 0;
    unsigned node = 0;
    getcpu(&cpu, &node);
    found.at(worker) = {cpu, node};
  };
  Seats reported;
  for (const WorkerInfo& worker : Backend(options).info().workers) reported.emplace_back(worker.cpu, *worker.node);
  EXPECT_EQ(Seats(found.begin(), found.begin() + reported.size()), reported);
  return reported;
}

class NumaTest : public testing::Test {
 protected:
  // It changes cgroups, which it may do only on a machine of its own.
  void SetUp() override {
    std::string arguments;
    std::getline(std::ifstream("/proc/cmdline"), arguments);
    on_rig_ = arguments.find("hostmoe_rig") != std::string::npos;
    ASSERT_TRUE(on_rig_) << "run scripts/test-numa";
  }

  void TearDown() override {
    if (!on_rig_) return;
    set("cgroup.procs", "0");
    for (const char* group : {"pod/app", "pod"}) std::filesystem::remove(cgroups_ / group);
  }

  void set(const std::string& file, const std::string& value) const {
    EXPECT_TRUE(std::ofstream(cgroups_ / file) << value << std::flush) << file;
  }

  // The limits go on the parent of the process's cgroup.
  void enter_container(const std::map<std::string, std::string>& limits) const {
    set("cgroup.subtree_control", "+cpu +cpuset +memory");
    std::filesystem::create_directories(cgroups_ / "pod/app");
    for (const auto& [file, value] : limits) set("pod/" + file, value);
    set("pod/app/cgroup.procs", "0");
  }

  // Each partition's pages must all be on its own node, and be that many twelfths of the weights.
  void expect_shares(moe::Engine& engine, const std::map<int, int>& twelfths) {
    const moe::LoadedLayer layer(engine, experts, {});
    const std::size_t twelfth = 3 * experts.gate.data.size() / 12 / sysconf(_SC_PAGESIZE);
    ASSERT_EQ(layer.weights().memory().size(), twelfths.size());
    for (std::size_t partition = 0; partition < layer.weights().memory().size(); ++partition) {
      const int node = *engine.partitions()[partition].node;
      EXPECT_EQ(pages_by_node(layer.weights().memory()[partition]),
                (std::map{std::pair(node, twelfths.at(node) * twelfth)}));
    }
  }

  std::vector<float> output_of(const BackendOptions& options) {
    Workload own = work;
    Backend(options).load(experts).forward(own.batch());
    return own.output;
  }

  Random random{1};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work{kShape, 2, random};

 private:
  std::filesystem::path cgroups_ = "/sys/fs/cgroup";
  bool on_rig_ = false;
};

TEST_F(NumaTest, WorkersRunWhereInfoSays) {
  EXPECT_EQ(real_seats({}), (Seats{{0, 0}, {1, 0}, {2, 1}, {3, 1}, {4, 2}, {5, 2}}));
  EXPECT_EQ(real_seats({.threads = 3}), (Seats{{0, 0}, {2, 1}, {4, 2}}));
  EXPECT_EQ(real_seats({.cpus = {5, 1}}), (Seats{{1, 0}, {5, 2}}));
  EXPECT_EQ(real_seats({.nodes = {1}}), (Seats{{2, 1}, {3, 1}}));
  EXPECT_EQ(real_seats({.rank = 2, .ranks = 3}), (Seats{{4, 2}, {5, 2}}));
}

TEST_F(NumaTest, ANodeWithoutCpusOfItsOwnIsRefused) {
  ASSERT_TRUE(std::filesystem::exists("/sys/devices/system/node/node3"));
  EXPECT_TRUE(fails_with([] { Backend({.nodes = {3}}); }, {"node 3", "0-2"}));
}

TEST_F(NumaTest, WeightsLieOnceOnTheirWorkersNodesInProportion) {
  moe::Engine even({});
  expect_shares(even, {{0, 4}, {1, 4}, {2, 4}});
  moe::Engine uneven({.threads = 4});
  expect_shares(uneven, {{0, 6}, {1, 3}, {2, 3}});
  EXPECT_EQ(count_mentions(even.info().warnings, "cannot"), 0);
}

TEST_F(NumaTest, BindingDecidesWhoeverTouchesThePages) {
  moe::Engine engine({});
  for (int partition = 0; partition < 3; ++partition) {
    const topology::Pages pages = engine.allocate(partition, 1 << 20, 0);
    std::fill_n(pages.data(), pages.size(), std::byte{1});
    EXPECT_EQ(pages_by_node(pages), (std::map{std::pair(partition, std::size_t{256})}));
  }
}

TEST_F(NumaTest, FirstTouchPlacesThemWhenBindingIsRefused) {
  with_calls_refused({SYS_mbind, SYS_set_mempolicy, SYS_get_mempolicy}, EPERM, [this] {
    moe::Engine engine({});
    expect_shares(engine, {{0, 4}, {1, 4}, {2, 4}});
    EXPECT_EQ(count_mentions(engine.info().warnings, "cannot bind memory"), 1);
  });
}

TEST_F(NumaTest, AFullNodeSpillsInsteadOfKilling) {
  moe::Engine engine({.nodes = {1}});
  const topology::Pages pages = engine.allocate(0, std::size_t{600} << 20, 0);
  for (std::size_t at = 0; at < pages.size(); at += sysconf(_SC_PAGESIZE)) pages.data()[at] = std::byte{1};
  const std::map<int, std::size_t> counts = pages_by_node(pages);
  EXPECT_GT(counts.size(), 1);
  EXPECT_GT(counts.at(1) * sysconf(_SC_PAGESIZE), pages.size() / 2);
}

// Memory that the kernel may drop at any time, as it may a model's file. The rig has no disk for a real one.
topology::Pages fill_with_cache(moe::Engine& engine, std::size_t bytes) {
  topology::Pages cache = engine.allocate(0, bytes, 0);
  for (std::size_t at = 0; at < cache.size(); at += sysconf(_SC_PAGESIZE)) cache.data()[at] = std::byte{1};
  EXPECT_EQ(madvise(cache.data(), cache.size(), MADV_FREE), 0);
  return cache;
}

double share_on(int node, const topology::Pages& memory) {
  return static_cast<double>(pages_by_node(memory)[node] * sysconf(_SC_PAGESIZE)) / static_cast<double>(memory.size());
}

TEST_F(NumaTest, WeightsPushTheCacheOffTheirNode) {
  moe::Engine engine({.nodes = {1}});
  const topology::Pages cache = fill_with_cache(engine, std::size_t{520} << 20);
  const topology::Pages plain = engine.allocate(0, 8 << 20, 0);
  std::fill_n(plain.data(), plain.size(), std::byte{1});
  ASSERT_LT(share_on(1, plain), 0.5) << "binding alone was enough, so this test shows nothing";

  const moe::LoadedLayer layer(engine, experts, {.expert_map = std::vector(32, 0)});
  EXPECT_EQ(share_on(1, layer.weights().memory().front()), 1);
  EXPECT_EQ(count_mentions(engine.info().warnings, "NUMA"), 0);
}

TEST_F(NumaTest, TheyDoSoTooInAContainerThatRefusesToMovePages) {
  std::optional<moe::Engine> engine;
  topology::Pages cache;
  std::optional<moe::LoadedLayer> layer;
  with_calls_refused(kRefusedWithCapability, EPERM, [&] {
    cache = fill_with_cache(engine.emplace(BackendOptions{.nodes = {1}}), std::size_t{520} << 20);
    layer.emplace(*engine, experts, LayerOptions{.expert_map = std::vector(32, 0)});
  });
  EXPECT_EQ(share_on(1, layer->weights().memory().front()), 1);
  EXPECT_EQ(count_mentions(engine->info().warnings, "NUMA"), 0);
}

TEST_F(NumaTest, AContainerThatHidesWherePagesAreIsToldWhatItNeeds) {
  with_calls_refused(kRefusedByDefault, EPERM,
                     [] { EXPECT_EQ(count_mentions(Backend().info().warnings, "--cap-add SYS_NICE"), 1); });
}

TEST_F(NumaTest, LookingForAPageInAContainerDoesNotBringItIn) {
  moe::Engine engine({});
  const topology::Pages pages = engine.allocate(2, 1 << 20, 0);
  with_calls_refused(kRefusedWithCapability, EPERM, [&] {
    EXPECT_EQ(topology::node_of_page(pages.data()), std::nullopt);
    *pages.data() = std::byte{1};
    EXPECT_EQ(topology::node_of_page(pages.data()), 2);
  });
}

// The first layer could use 140 MB for a prompt, and could have them until the second has taken its weights.
TEST_F(NumaTest, TheWorkspaceShrinksToWhatAContainerHasLeft) {
  constexpr std::size_t kContainer = 320'000'000;
  enter_container({{"memory.max", std::to_string(kContainer)}});
  const Shape wide{4096, 32, 8, 8};
  const Experts small = random_experts(wide, Format::q8_0, random);
  Backend backend;
  const Layer first = backend.load(small, {.kernels = Kernels::builtin});
  ASSERT_GT(backend.workspace_bytes(), 130'000'000);
  const Layer second = backend.load(experts, {.expert_map = std::vector(220, 0)});
  ASSERT_GT(second.weight_bytes(), 200'000'000);
  EXPECT_LT(backend.workspace_bytes(), (kContainer - second.weight_bytes()) / 2);

  Workload prompt(wide, 1024, random);
  first.forward(prompt.batch());
  EXPECT_NE(prompt.output.back(), 0);

  // These weights would fit, but not the smallest workspace for their calls.
  const Experts widest = random_experts({32768, 32, 1, 1}, Format::q8_0, random);
  Backend many({.threads = 48});
  EXPECT_TRUE(fails_with([&] { (void)many.load(widest); }, {"and their calls", "are free"}));
}

TEST_F(NumaTest, WeightsThatDoNotFitTheirNodeStillWorkAndAreReported) {
  const std::vector<float> expected = output_of({.threads = 1});
  moe::Engine engine({.nodes = {1}});
  const topology::Pages others = engine.allocate(0, std::size_t{420} << 20, 0);
  for (std::size_t at = 0; at < others.size(); at += sysconf(_SC_PAGESIZE)) others.data()[at] = std::byte{1};
  std::vector<int> map(128);
  for (int expert = 0; expert < 128; ++expert) map[expert] = expert % kShape.experts;
  const moe::LoadedLayer layer(engine, experts, {.expert_map = map});

  const double remote = 1 - share_on(1, layer.weights().memory().front());
  ASSERT_GT(remote, 0.1);
  const std::string warning = engine.info().warnings.back();
  ASSERT_NE(warning.find("not on their workers' NUMA nodes"), std::string::npos) << warning;
  EXPECT_NEAR(std::stod(warning), 100 * remote, 5);
  moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
  engine.pool().run(job);
  EXPECT_TRUE(same_bits(work.output, expected));
}

// The same experts in one mapping, all of whose pages begin on one node.
class InPlaceTest : public NumaTest {
 protected:
  void copy_to_node(int node, int flags, int file = -1, int advice = MADV_NOHUGEPAGE) {
    const std::size_t each = experts.up.data.size();
    memory = {static_cast<std::byte*>(mmap(nullptr, 3 * each, PROT_READ | PROT_WRITE, flags, file, 0)), 3 * each};
    madvise(memory.data(), memory.size(), advice);
    std::thread([&] {
      ASSERT_FALSE(engine.topology().confine_this_thread({2 * node}));
      for (std::size_t at = 0; Projection * projection : {&in_place.gate, &in_place.up, &in_place.down}) {
        std::ranges::copy(projection->data, &memory[at]);
        projection->data = memory.subspan(std::exchange(at, at + each), each);
      }
    }).join();
  }

  // The kernel moves the huge pages of a file in memory as it does the large folios of one on a disk.
  void copy_to_huge_file(int expert_count) {
    ASSERT_TRUE(std::ofstream("/sys/kernel/mm/transparent_hugepage/shmem_enabled") << "advise" << std::flush);
    shape = {1536, 768, expert_count, 2};  // A matrix has 1.2 MB.
    in_place = experts = random_experts(shape, Format::q8_0, random);
    const int file = memfd_create("weights", 0);
    ASSERT_EQ(ftruncate(file, static_cast<off_t>(3 * experts.up.data.size())), 0);
    copy_to_node(0, MAP_SHARED, file, MADV_HUGEPAGE);
    close(file);
    std::ifstream table("/proc/self/smaps_rollup");
    for (std::string word; table >> word && word != "ShmemPmdMapped:";) {
    }
    std::size_t kilobytes = 0;
    table >> kilobytes;
    ASSERT_GT(1024 * kilobytes, memory.size() * 3 / 4) << "the file is not in huge pages, so this test shows nothing";
  }

  // The kernel's thread that joins small pages into huge ones usually sleeps for ten seconds at a time. This lets it go
  // through all memory now. The first pass that ends may have been half done already.
  static void let_the_kernel_join_pages() {
    const std::filesystem::path folder = "/sys/kernel/mm/transparent_hugepage/khugepaged";
    const auto read = [&](const char* name) {
      long value = 0;
      EXPECT_TRUE(std::ifstream(folder / name) >> value) << name;
      return value;
    };
    const long usual_sleep = read("scan_sleep_millisecs");
    const long passes = read("full_scans");
    ASSERT_TRUE(std::ofstream(folder / "scan_sleep_millisecs") << 1 << std::flush);
    while (read("full_scans") < passes + 2) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ASSERT_TRUE(std::ofstream(folder / "scan_sleep_millisecs") << usual_sleep << std::flush);
  }

  // Registering a buffer with io_uring pins its pages as a GPU's driver does.
  void pin() {
    io_uring_params parameters{};
    ring = static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters));
    const iovec buffer{memory.data(), memory.size()};
    ASSERT_EQ(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1), 0);
  }

  // The kernel's own balancing would move pages too, and hides where those are that it is watching.
  void SetUp() override {
    NumaTest::SetUp();
    ASSERT_FALSE(HasFatalFailure());
    ASSERT_TRUE(std::ofstream("/proc/sys/kernel/numa_balancing") << 0 << std::flush);
  }

  void TearDown() override {
    close(ring);
    munmap(memory.data(), memory.size());
    NumaTest::TearDown();
  }

  // Runs a call that uses every expert, and checks its result.
  void run(const moe::LoadedLayer& layer) { run(layer, engine); }
  void run(const moe::LoadedLayer& layer, moe::Engine& on) {
    work = Workload(shape, shape.experts / shape.top_k, random);
    std::iota(work.expert_ids.begin(), work.expert_ids.end(), 0);
    const std::vector<float> expected = output_of({.threads = 1});
    moe::ForwardJob job(on.workspace(), layer.computation(), work.batch());
    on.pool().run(job);
    EXPECT_TRUE(same_bits(work.output, expected));
  }

  // Of the rows that the call's workers are dealt, the share that lies on the worker's own node.
  double local_share(const moe::LoadedLayer& layer) {
    const moe::Computation& computation = layer.computation();
    std::vector<moe::ExpertRoutes> room(shape.experts);
    const moe::Chunk chunk{.tokens = shape.experts / shape.top_k,
                           .top_k = shape.top_k,
                           .experts = moe::list_experts(std::vector(shape.experts, 1), room)};
    double rows = 0;
    double local = 0;
    for (const moe::PhaseKind kind : {moe::PhaseKind::gate_up, moe::PhaseKind::down}) {
      const moe::Cut cut(kind, computation.outline, chunk);
      const moe::HeldProjection& held =
          *(kind == moe::PhaseKind::down ? *computation.down : computation.first[1]).weights;
      EXPECT_EQ(cut.runs(), 6);
      for (int tile = 0; tile < cut.tiles(); ++tile) {
        cut.for_each_piece(tile, std::nullopt, [&](const moe::Piece& piece, const auto&) {
          for (int row = piece.rows.first; row < piece.rows.end(); ++row, ++rows) {
            const std::byte* address = held.address({piece.partition, piece.group.expert, row});
            local += topology::node_of_page(address) == tile / cut.run_length() / 2 ? 1 : 0;
          }
        });
      }
    }
    return local / rows;
  }

  moe::Engine engine{{}};
  Shape shape = kShape;
  Experts in_place = experts;
  std::span<std::byte> memory;
  int ring = -1;
};

TEST_F(InPlaceTest, ArraysMoveToTheirWorkersAfterTheFirstCall) {
  copy_to_node(1, MAP_PRIVATE | MAP_ANONYMOUS);
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  EXPECT_LT(local_share(layer), 0.5);
  run(layer);
  EXPECT_GT(local_share(layer), 0.95);
  run(layer);
}

TEST_F(InPlaceTest, SoDoThePagesOfAFileThatWereNotMappedInAtTheLoad) {
  const int file = memfd_create("weights", 0);
  ASSERT_EQ(ftruncate(file, static_cast<off_t>(3 * experts.up.data.size())), 0);
  copy_to_node(2, MAP_SHARED, file);
  close(file);
  ASSERT_EQ(madvise(memory.data(), memory.size(), MADV_DONTNEED), 0);
  ASSERT_EQ(mprotect(memory.data(), memory.size(), PROT_READ), 0);
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  EXPECT_GT(local_share(layer), 0.95);
}

TEST_F(InPlaceTest, SoDoThoseOfExpertsThatWereAllLeftOutAtTheLoad) {
  copy_to_node(1, MAP_PRIVATE | MAP_ANONYMOUS);
  const std::vector all = {0, 1, 2, 3, 4, 5, 6, 7};
  moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place, .left_out = all});
  layer.load_experts(engine, in_place, all);
  run(layer);
  EXPECT_GT(local_share(layer), 0.95);
}

TEST_F(InPlaceTest, PagesMoveInAContainerThatRefusesMovePagesAndTheMappingStaysWhole) {
  copy_to_node(1, MAP_PRIVATE | MAP_ANONYMOUS);
  std::optional<moe::Engine> confined;
  std::optional<moe::LoadedLayer> layer;
  with_calls_refused(kRefusedWithCapability, EPERM, [&] {
    layer.emplace(confined.emplace(BackendOptions{}), in_place, LayerOptions{.layout = Layout::in_place});
    run(*layer, *confined);
  });
  EXPECT_GT(local_share(*layer), 0.95);
  int parts = 0;
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);)
    parts += std::stoul(line, nullptr, 16) - reinterpret_cast<std::uintptr_t>(memory.data()) < memory.size() ? 1 : 0;
  EXPECT_LE(parts, 1);
}

TEST_F(InPlaceTest, LargePagesAreSplitSoThatEachNodeGetsItsRows) {
  ASSERT_NO_FATAL_FAILURE(copy_to_huge_file(4));
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  EXPECT_GT(local_share(layer), 0.9);
  let_the_kernel_join_pages();
  EXPECT_GT(local_share(layer), 0.9);
}

TEST_F(InPlaceTest, TheKernelDoesNotJoinAnArraysPagesAgain) {
  copy_to_node(1, MAP_PRIVATE | MAP_ANONYMOUS, -1, MADV_HUGEPAGE);
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  let_the_kernel_join_pages();
  EXPECT_GT(local_share(layer), 0.95);
}

// The kernel does not split locked pages, just as it does not those that have yet to be written to the disk.
TEST_F(InPlaceTest, LargePagesThatCannotBeSplitAreSharedEvenly) {
  ASSERT_NO_FATAL_FAILURE(copy_to_huge_file(16));
  ASSERT_EQ(mlock(memory.data(), memory.size()), 0);
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  EXPECT_LT(local_share(layer), 0.6) << "the pages were split, or all stayed on one node";
  std::map<int, std::size_t> counts = pages_by_node(memory);
  for (const int node : {0, 1, 2})
    EXPECT_NEAR(1.0 * counts[node] * sysconf(_SC_PAGESIZE) / memory.size(), 1.0 / 3, 0.15) << node;
}

TEST_F(InPlaceTest, PinnedMemoryOnOneNodeIsDealtToThatNodesWorkers) {
  copy_to_node(1, MAP_PRIVATE | MAP_ANONYMOUS);
  pin();
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  EXPECT_EQ(local_share(layer), 1);
  EXPECT_EQ(layer.computation().outline.down.split[1].count, kShape.hidden);
}

TEST_F(InPlaceTest, PinnedMemoryOnTwoNodesGivesEachItsRows) {
  copy_to_node(2, MAP_PRIVATE | MAP_ANONYMOUS);
  const std::size_t matrix = memory.size() / 3 / kShape.experts;
  for (std::size_t at = 0; at < memory.size(); at += matrix) topology::move_pages(memory.subspan(at, matrix / 4), 0);
  pin();
  const moe::LoadedLayer layer(engine, in_place, {.layout = Layout::in_place});
  run(layer);
  EXPECT_GT(local_share(layer), 0.95);
  // The page on the edge reaches ten rows into the next panel.
  EXPECT_NEAR(layer.computation().outline.down.split[0].count, kShape.hidden / 4.0, kernels::kPanelRows);
}

TEST_F(NumaTest, TheSplitChangesNoBit) {
  work.output = output_of({.threads = 1});
  EXPECT_LE(work.error(experts), 0.03);
  EXPECT_TRUE(same_bits(output_of({}), work.output));
  EXPECT_TRUE(same_bits(output_of({.threads = 4, .pin = false}), work.output));
}

TEST_F(NumaTest, AQuotaLimitsTheWorkersAndIsNamed) {
  enter_container({{"cpu.max", "265000 100000"}});
  const Backend backend;
  EXPECT_EQ(worker_affinities(), (Affinities{{0, 1}, {2, 3}}));
  EXPECT_EQ(count_mentions(backend.info().notes, "the cgroup's quota is 2.65 CPUs"), 1);
  EXPECT_EQ(count_mentions(backend.info().notes, "sleep at once"), 1);
}

TEST_F(NumaTest, ACpusetIsKeptAndItsNodeKeepsItsId) {
  enter_container({{"cpuset.cpus", "2-3"}, {"cpuset.mems", "1"}});
  EXPECT_EQ(real_seats({}), (Seats{{2, 1}, {3, 1}}));
  EXPECT_TRUE(fails_with([] { Backend({.cpus = {3, 4}}); }, {"CPU 4", "2-3"}));
  moe::Engine engine({});
  expect_shares(engine, {{1, 12}});
}

TEST_F(NumaTest, CpusWhoseNodeIsForbiddenStillWork) {
  const std::vector<float> expected = output_of({.threads = 1});
  enter_container({{"cpuset.cpus", "2-5"}, {"cpuset.mems", "2"}});
  const BackendInfo info = Backend().info();
  ASSERT_EQ(info.workers.size(), 4);
  EXPECT_EQ(info.workers.front().node, std::nullopt);
  EXPECT_EQ(info.workers.back().node, 2);
  EXPECT_TRUE(same_bits(output_of({}), expected));
}

}  // namespace
}  // namespace hostmoe::test
