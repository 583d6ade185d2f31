// What calls allocate and what layers keep resident. A program of its own, because it replaces malloc.
#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <numeric>

#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"
#include "topology/free_memory.hpp"
#include "topology/pages.hpp"

namespace {
std::atomic<long> allocations{0};

// After so many more of this thread's calls of malloc, all of them fail. A negative number never runs out.
thread_local long mallocs_left = -1;
}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name): glibc's own names
extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);

#pragma GCC visibility push(default)
void* malloc(std::size_t size) noexcept {
  if (mallocs_left == 0) return nullptr;
  return --mallocs_left, ++allocations, __libc_malloc(size);
}
void* calloc(std::size_t count, std::size_t size) noexcept { return ++allocations, __libc_calloc(count, size); }
void* realloc(void* old, std::size_t size) noexcept { return ++allocations, __libc_realloc(old, size); }
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return ++allocations, __libc_memalign(alignment, size);
}
int posix_memalign(void** out, std::size_t alignment, std::size_t size) noexcept {
  *out = aligned_alloc(alignment, size);
  return *out != nullptr ? 0 : ENOMEM;
}
#pragma GCC visibility pop
}
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

namespace hostmoe::test {
namespace {

double resident_bytes() {
  malloc_trim(0);
  double size = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

TEST(Memory, SourcePagesGoWhileALayerLoads) {
  const TemporaryFile file("peak.gguf");
  {
    Random random(3);
    const Experts experts = random_experts({2048, 768, 128, 8}, Format::q4_k, random);
    GgufBuilder builder;
    builder.add_layer(0, experts);
    builder.write(file.path());
  }
  const auto weights = static_cast<double>(std::filesystem::file_size(file.path()));
  Backend backend({.threads = 1});
  const Experts experts = Checkpoint::open(file.path()).experts(0);
  const double before = resident_bytes();
  std::ofstream("/proc/self/clear_refs") << 5;  // forgets the peak
  const Layer layer = backend.load(experts);
  const double peak = static_cast<double>(topology::read_peak_resident_bytes()) - before;
  EXPECT_GE(peak, weights);
  EXPECT_LE(peak, weights + 100e6);

  Random random(4);
  Workload work({2048, 768, 128, 8}, 2, random);
  layer.forward(work.batch());
  EXPECT_LE(work.error(experts), 0.018) << "the layer was loaded in several batches";
}

TEST(Memory, DroppedExpertsLeaveTheResidentSetAndAreNotHeldTwiceOnTheirReturn) {
  Random random(5);
  const Experts experts = random_experts({2048, 768, 32, 8}, Format::q8_0, random);
  Backend backend({.threads = 1});
  Layer layer = backend.load(experts);
  const auto half = static_cast<double>(layer.weight_bytes()) / 2;
  std::vector<int> even;
  for (int expert = 0; expert < experts.count; expert += 2) even.push_back(expert);
  const double before = resident_bytes();
  std::ofstream("/proc/self/clear_refs") << 5;
  layer.drop_experts(even);
  EXPECT_NEAR(resident_bytes(), before - half, 4e6);
  layer.load_experts(experts, even);
  EXPECT_NEAR(static_cast<double>(topology::read_peak_resident_bytes()), before, 8e6);
}

// The number after that word, in one of the kernel's tables.
double number_after(const std::string& key, const char* path) {
  std::ifstream file(path);
  for (std::string word; file >> word && word != key;) {
  }
  double number = 0;
  file >> number;
  return number;
}

TEST(Memory, ExpertsThatComeOneAtATimeKeepTheirHugePages) {
  if (!topology::huge_pages_available()) GTEST_SKIP() << "transparent huge pages are off";
  constexpr double kHugePage = 2 << 20;
  // A huge page that the kernel was asked for and did not have counts too.
  const auto huge_pages = [] {
    return number_after("AnonHugePages:", "/proc/self/smaps_rollup") * 1024 / kHugePage +
           number_after("thp_fault_fallback", "/proc/vmstat");
  };
  Random random(7);
  const Shape shape{1024, 256, 40, 4};
  const Experts experts = random_experts(shape, Format::q8_0, random);
  std::vector<int> all(shape.experts);
  std::iota(all.begin(), all.end(), 0);
  Backend backend({.threads = 1});
  Layer layer = backend.load(experts, {.left_out = all});
  const double before = huge_pages();
  for (const int expert : all) {
    layer.load_experts(experts, std::array{expert});
    layer.drop_experts(std::array{expert / 2});
    layer.load_experts(experts, std::array{expert / 2});
  }
  EXPECT_GE(huge_pages() - before, std::floor(static_cast<double>(layer.weight_bytes()) / kHugePage));
  Workload work(shape, 40, random);
  layer.forward(work.batch());
  EXPECT_LE(work.error(experts), 0.018);
}

TEST(Memory, ResultsThatATaskHasAwaitedAreFreedAtOnce) {
  const Backend backend({.threads = 1});
  const TaskQueue queue = backend.queue();
  const auto growth = [&] {
    const double before = resident_bytes();
    for (int task = 0; task < 1000; ++task) queue.enqueue([] { return std::vector<char>(1 << 20, 1); }).wait();
    return resident_bytes() - before;
  };
  EXPECT_LT(queue.enqueue(growth).get(), 20e6);
}

TEST(Memory, ABackendEndsWithoutAnyAllocation) {
  std::optional<Backend> backend(std::in_place, BackendOptions{.threads = 2, .queue_shards = 2});
  const TaskFuture<void> task = backend->queue().enqueue([] {});
  mallocs_left = 0;
  backend.reset();
  mallocs_left = -1;
  EXPECT_TRUE(task.ready());
}

TEST(Memory, OpeningACheckpointSurvivesTheFailureOfEachAllocation) {
  const TemporaryFile folder("starved");
  std::filesystem::create_directories(folder.path() / "empty");
  Random random(6);
  const Experts experts = random_experts({32, 32, 2, 1}, Format::f32, random);
  GgufBuilder builder;
  builder.add_layer(0, experts);
  builder.write(folder.path() / "model.gguf");
  std::ofstream(folder.path() / "empty" / "notes.txt") << "This folder has no model.";
  std::ofstream(folder.path() / "config.json") << R"({"model_type": "qwen3_moe", "nested": [{"deeper": [1, {}]}]})";
  const std::string header =
      R"({"model.layers.0.mlp.experts.0.up_proj.weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]}})";
  const std::uint64_t length = header.size();
  std::ofstream(folder.path() / "model.safetensors")
      << std::string_view(reinterpret_cast<const char*>(&length), sizeof length) << header << "0000";

  for (const std::filesystem::path& path : {folder.path() / "model.gguf", folder.path() / "empty", folder.path()}) {
    long allowed = 0;
    for (bool ran_out = true; ran_out; ++allowed) {
      mallocs_left = allowed;
      try {
        (void)Checkpoint::open(path);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): anything but an abort will do
      }
      ran_out = std::exchange(mallocs_left, -1) == 0;
    }
    EXPECT_GT(allowed, 10) << path;
  }
}

TEST(Memory, CallsOnTheBuiltInTilesAllocateNothing) {
  const Shape shape{256, 256, 16, 4};
  Random random(1);
  Backend backend;
  Workload work(shape, 1500, random);
  for (const Format format : all_formats()) {
    for (const bool precise : {false, true}) {
      const long at_start = allocations;
      const Layer layer = backend.load(random_experts(shape, format, random),
                                       {precise, Kernels::builtin, precise ? Layout::in_place : Layout::packed});
      layer.submit({}).wait();
      const long before = allocations;
      ASSERT_GT(before, at_start) << "the counter does not count";
      Batch batch = work.batch();
      for (const int tokens : {1, 32, 1500}) {
        batch.tokens = tokens;
        layer.forward(batch);
        layer.submit(batch).wait();
      }
      EXPECT_EQ(allocations, before) << format_name(format);
    }
  }
}

TEST(Memory, LayersFromAFileKeepOnlyTheirPackedWeights) {
  constexpr int kLayers = 4;
  const Shape shape{2048, 768, 24, 8};
  Random random(2);
  const TemporaryFile file("resident.gguf");
  {
    const Experts experts = fixtures::random_experts(shape, {Format::q4_k, Format::q4_k, Format::q6_k}, random);
    GgufBuilder builder;
    for (int layer = 0; layer < kLayers; ++layer) builder.add_layer(layer, experts);
    builder.write(file.path());
  }
  const auto weights = static_cast<double>(std::filesystem::file_size(file.path()));
  Workload work(shape, 1024, random);
  const double before = resident_bytes();

  Backend backend;
  const Checkpoint checkpoint = Checkpoint::open(file.path());
  std::vector<Layer> layers;
  layers.push_back(backend.load(checkpoint.experts(0)));
  const std::size_t workspace = backend.workspace_bytes();
  for (int layer = 1; layer < kLayers; ++layer) layers.push_back(backend.load(checkpoint.experts(layer)));
  layers.back().forward(work.batch());

  EXPECT_EQ(backend.workspace_bytes(), workspace);
  const double ratio = (resident_bytes() - before - static_cast<double>(workspace)) / weights;
  std::cout << "resident memory beside the " << workspace << " bytes of workspace: " << ratio << " times the weights\n";
  EXPECT_LE(ratio, 1.08);
  EXPECT_GE(ratio, 0.9);
}

}  // namespace
}  // namespace hostmoe::test
