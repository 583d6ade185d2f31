// What a layer in place does when its files change.
#include <fmt/format.h>
#include <sys/mman.h>

#include <csignal>

#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/export/copy_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "tests/support/common.hpp"
#include "tests/support/gguf_builder.hpp"

namespace hostmoe::test {
namespace {

// The file is dated back, since the clock for files may not tick between two writes.
void write_earlier(const GgufBuilder& builder, const std::filesystem::path& path) {
  builder.write(path);
  last_write_time(path, last_write_time(path) - std::chrono::seconds(1));
}

void overwrite_end(const std::filesystem::path& path) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(-64, std::ios::end) << "other weights";
}

class ChangingFileTest : public testing::Test {
 protected:
  static constexpr Shape kLayer{256, 128, 4, 2};

  void SetUp() override {
    builder.add_layer(0, source);
    write_earlier(builder, file.path());
    experts = Checkpoint::open(file.path()).experts(0);
  }

  // Runs a call on this thread, and changes the file when its last phase of products is about to begin.
  void call_with_change(const std::function<void()>& change) {
    moe::Engine engine({.threads = 1});
    const moe::LoadedLayer layer(engine, experts, kInPlace);
    moe::ForwardJob job(engine.workspace(), layer.computation(), work.batch());
    for (runtime::Phase phase; job.next_phase(phase);) {
      if (job.phase_kind() == moe::PhaseKind::down) change();
      for (int tile = 0; tile < phase.tiles(); ++tile) job.run_tile({tile});
    }
  }

  const LayerOptions kInPlace{.layout = Layout::in_place};
  Random random{1};
  Experts source = random_experts(kLayer, Format::q8_0, random);
  Workload work{kLayer, 1, random};
  GgufBuilder builder;
  TemporaryFile file{"changing.gguf"};
  Experts experts;
};

TEST_F(ChangingFileTest, TheVeryNextUseOfAnyKindFails) {
  Backend backend;
  const Layer layer = backend.load(experts, kInPlace);
  const Matrices up = backend.pack(experts.up, kLayer.experts, kLayer.intermediate, kLayer.hidden, kInPlace);
  const std::array<std::function<void()>, 7> uses = {[&] { layer.forward(work.batch()); },
                                                     [&] {
                                                       Batch batch = work.batch();
                                                       batch.background = true;
                                                       layer.submit(batch).wait();
                                                     },
                                                     [&] { up.multiply(work.batch()); },
                                                     [&] { (void)layer.unpack(0); },
                                                     [&] { (void)up.unpack(0); },
                                                     [&] { layer.fetch(std::array{0}); },
                                                     [&] { layer.write_experts(std::array{MatrixCopy{}}).wait(); }};
  for (const auto& use : uses) use();
  overwrite_end(file.path());
  for (const auto& use : uses)
    EXPECT_TRUE(fails_with(std::cref(use), {file.path().string(), "has changed"})) << &use - uses.data();
}

TEST_F(ChangingFileTest, AWriteDuringACallFailsThatCall) {
  call_with_change([] {});
  EXPECT_LE(work.error(source), 0.018);
  const auto call = [&] { call_with_change([&] { overwrite_end(file.path()); }); };
  EXPECT_TRUE(fails_with(call, {file.path().string(), "has changed"}));
}

TEST_F(ChangingFileTest, ATruncationDuringACallIsAnErrorAndSparesOtherFiles) {
  const TemporaryFile other("other.gguf");
  builder.write(other.path());
  Backend backend;
  const Layer spared = backend.load(Checkpoint::open(other.path()).experts(0), kInPlace);
  const auto call = [&] { call_with_change([&] { std::filesystem::resize_file(file.path(), 0); }); };
  EXPECT_TRUE(fails_with(call, {file.path().string(), "truncated"}));
  spared.forward(work.batch());
  EXPECT_LE(work.error(source), 0.018);
}

TEST_F(ChangingFileTest, AFileThatLooksAsBeforeAfterAFailedReadStaysRefused) {
  Backend backend;
  const Layer layer = backend.load(experts, kInPlace);
  layer.forward(work.batch());
  const auto time = last_write_time(file.path());
  std::filesystem::resize_file(file.path(), 0);
  EXPECT_TRUE(fails_with([&] { layer.forward(work.batch()); }, {"truncated"}));
  builder.write(file.path());
  last_write_time(file.path(), time);
  EXPECT_TRUE(fails_with([&] { layer.forward(work.batch()); }, {"truncated"}));
}

TEST_F(ChangingFileTest, ATruncationWhileExpertsAreWrittenIsAnError) {
  moe::Engine engine({.threads = 1});
  const moe::LoadedLayer layer(engine, experts, kInPlace);
  std::vector<std::byte> codes(source.gate.data.size() / kLayer.experts);
  moe::CopyJob job(engine, layer.weights(), std::array{MatrixCopy{.codes = codes}});
  std::filesystem::resize_file(file.path(), 0);
  engine.pool().run(job);
  EXPECT_TRUE(fails_with([&] { job.rethrow(); }, {file.path().string(), "truncated"}));
}

// Each child starts afresh, so the program's handler is there before the first layer is loaded.
class BusErrorDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static Layer load(Layout layout = Layout::in_place) {
    Random random(1);
    const Experts source = random_experts({32, 32, 2, 1}, Format::f32, random);
    GgufBuilder builder;
    builder.add_layer(0, source);
    const TemporaryFile file("guarded.gguf");
    builder.write(file.path());
    return Backend({.threads = 1}).load(Checkpoint::open(file.path()).experts(0), {.layout = layout});
  }

  static void fault_beside_a_layer() {
    [[maybe_unused]] const Layer layer = load();
    alarm(60);
    _exit(*static_cast<volatile char*>(mmap(nullptr, 1, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0)));
  }
};

TEST_F(BusErrorDeathTest, TheProgramsOwnStillEndIt) {
  EXPECT_EXIT(fault_beside_a_layer(), testing::KilledBySignal(SIGBUS), "");
  EXPECT_EXIT((load(), std::raise(SIGBUS)), testing::KilledBySignal(SIGBUS), "");
}

TEST_F(BusErrorDeathTest, APackedLayerInstallsNoHandler) {
  const auto has_handler = [] {
    const Layer layer = load(Layout::packed);
    return std::signal(SIGBUS, SIG_DFL) != SIG_DFL;
  };
  EXPECT_EXIT(_exit(has_handler()), testing::ExitedWithCode(0), "");
}

TEST_F(BusErrorDeathTest, TheProgramsOwnStillReachItsHandler) {
  const auto fault_with_handler = [] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t* info, void*) { _exit(info->si_code == BUS_ADRERR ? 42 : 1); };
    sigaction(SIGBUS, &action, nullptr);
    fault_beside_a_layer();
  };
  EXPECT_EXIT(fault_with_handler(), testing::ExitedWithCode(42), "");
}

// The program is linked so that its own calls of fstat come here. Checking an open file is one such call.
std::atomic<int> file_checks = 0;

extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
int __real_fstat(int descriptor, struct stat* status);
int __wrap_fstat(int descriptor, struct stat* status) {
  ++file_checks;
  return __real_fstat(descriptor, status);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
}

TEST(ManyShards, ACallChecksOnlyTheFilesOfItsOwnExpertsAndEachOnce) {
  constexpr Shape kLayer{32, 32, 480, 8};
  Random random(2);
  const Experts source = random_experts(kLayer, Format::q8_0, random);
  const TemporaryFile folder("shards");
  std::filesystem::create_directory(folder.path());
  const auto shard = [&](int expert) {
    return folder.path() / fmt::format("model-{:05}-of-{:05}.gguf", expert + 1, kLayer.experts);
  };
  for (int expert = 0; expert < kLayer.experts; ++expert) {
    GgufBuilder builder;
    builder.numbers.insert(
        {{"split.no", expert}, {"split.count", kLayer.experts}, {"qwen3moe.expert_count", kLayer.experts}});
    for (const auto& [role, stack] : {std::pair("gate", source.gate), {"up", source.up}, {"down", source.down}}) {
      const std::size_t size = stack.data.size() / kLayer.experts;
      builder.tensors[fmt::format("blk.0.ffn_{}.{}.weight", role, expert)] = {
          {32, 32}, GgufBuilder::type_of(Format::q8_0), stack.data.subspan(expert * size, size)};
    }
    write_earlier(builder, shard(expert));
  }
  const Experts experts = Checkpoint::open(shard(0)).experts(0);
  Backend backend({.threads = 1});
  file_checks = 0;
  (void)backend.load(experts);
  EXPECT_EQ(file_checks, 3 * kLayer.experts);
  const Layer layer = backend.load(experts, {.layout = Layout::in_place});
  Workload work(kLayer, 1, random);
  work.expert_ids = {0, 7, 8, 100, 200, 300, 400, 479};
  file_checks = 0;
  layer.forward(work.batch());
  EXPECT_EQ(file_checks.exchange(0), 2 * kLayer.top_k) << "a call that fetches checks before and after";
  overwrite_end(shard(9));
  layer.forward(work.batch());
  EXPECT_EQ(file_checks, kLayer.top_k);
  EXPECT_LE(work.error(source), 0.03);
  overwrite_end(shard(479));
  EXPECT_TRUE(fails_with([&] { layer.forward(work.batch()); }, {shard(479).string(), "has changed"}));
}

}  // namespace
}  // namespace hostmoe::test
