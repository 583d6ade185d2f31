// The files that HOSTMOE_WATCH offers.
#include <fcntl.h>
#include <sys/inotify.h>

#include <latch>

#include "tests/support/system.hpp"
#include "tests/support/trace.hpp"
#include "tests/support/watched_folder.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;

TEST(Watch, FilesGiveCountersAndATraceWithoutWakingAWorker) {
  const TemporaryFile folder("watched");
  const Variable variable("HOSTMOE_WATCH", folder.path().c_str());
  EXPECT_TRUE(fails_with([] { Backend(); }, {"HOSTMOE_WATCH", "No such file"}));
  std::filesystem::create_directory(folder.path());
  Backend backend({.threads = 2});
  Random random(1);
  constexpr Shape kShape{64, 64, 4, 2};
  const Layer layer = backend.load(random_experts(kShape, Format::q8_0, random));
  Workload work(kShape, 3, random);
  layer.forward(work.batch());
  expect_workers_to_fall_silent();

  const std::set<std::filesystem::path> files(std::filesystem::directory_iterator(folder.path()), {});
  ASSERT_EQ(files.size(), 3);
  const std::uint64_t wake_ups = backend.counters().wake_ups;
  for (int reader = 0; reader < 50; ++reader) {
    const nlohmann::json counters = nlohmann::json::parse(std::ifstream(*files.begin()));
    EXPECT_EQ(counters["layers"][0]["tokens"], 3);
    EXPECT_EQ(counters["wake_ups"], wake_ups);
  }
  EXPECT_LT(open(files.rbegin()->c_str(), O_RDONLY | O_NONBLOCK), 0);  // This reader leaves without its answer.
  std::string trace;
  {
    const std::jthread caller([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) layer.forward(work.batch());
    });
    std::getline(std::ifstream(*files.rbegin()), trace);
  }
  EXPECT_GT(span_names(trace).count("call"), 0);
  backend.shut_down();
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

class WatchTest : public testing::Test, protected WatchedFolder {};

// The metrics are whole if they have their last line.
bool is_whole(const std::filesystem::path& file, std::istream& opened) {
  if (file.extension() == ".json") return nlohmann::json::accept(opened);
  const std::string text(std::istreambuf_iterator<char>(opened), {});
  return text.find("\nhostmoe_gpu_failed_uploads_total{") != std::string::npos && text.ends_with("} 0\n");
}

TEST_F(WatchTest, ReadersAtOnceGetAWholeAnswerEach) {
  const Backend backend({.threads = 1});
  std::vector<std::jthread> readers;
  for (const std::filesystem::path& file : files()) {
    const int answers = file.filename().string().starts_with("trace") ? 1 : 200;  // A trace takes a second.
    for (int reader = 0; reader < 4; ++reader) {
      readers.emplace_back([file, answers] {
        for (int answer = 0; answer < answers; ++answer) {
          std::ifstream opened(file);
          ASSERT_TRUE(is_whole(file, opened));
        }
      });
    }
  }
}

TEST_F(WatchTest, AReaderDuringShutdownGetsAWholeAnswerOrNoFileAndNothingLeaks) {
  const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
  (void)Backend({.threads = 1});
  const auto before = descriptors();
  for (int round = 0; round < 50; ++round) {
    std::latch reading(3);
    std::vector<std::jthread> readers;
    Backend backend({.threads = 1});
    for (const std::filesystem::path& file : files()) {
      readers.emplace_back([&reading, file] {
        reading.count_down();
        while (std::ifstream opened{file}) ASSERT_TRUE(is_whole(file, opened));
      });
    }
    reading.wait();
  }
  EXPECT_EQ(descriptors(), before);
  EXPECT_TRUE(files().empty());
}

TEST_F(WatchTest, ShutdownLeavesTheProgramItsOwnTrace) {
  Backend backend({.threads = 1});
  backend.start_trace();
  backend.queue().enqueue_in_order([] {}).get();
  backend.shut_down();
  EXPECT_EQ(span_names(backend.stop_trace()).count("task"), 1);
}

// A collector that opened such a file before it had its lease would end the offer.
TEST_F(WatchTest, NoFileIsCreatedUnderANameThatACollectorReads) {
  const Backend backend({.threads = 1});
  const std::filesystem::path metrics = *std::next(files().begin());
  const int changes = inotify_init1(IN_NONBLOCK);
  ASSERT_GE(inotify_add_watch(changes, metrics.parent_path().c_str(), IN_CREATE), 0);
  ASSERT_TRUE(std::ifstream(metrics).is_open());
  std::array<char, sizeof(inotify_event) + NAME_MAX + 1> event{};
  ASSERT_GT(read(changes, event.data(), event.size()), 0);
  close(changes);
  EXPECT_NE(std::filesystem::path(&event[sizeof(inotify_event)]).extension(), ".prom");
}

class WatchedLayers : public WatchTest {
 protected:
  static constexpr Shape kShape{64, 64, 32, 2};

  Layer load(std::string name) {
    experts.name = std::move(name);
    return backend.load(experts);
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> found;
    for (const nlohmann::json counters = watched_counters(); const nlohmann::json& layer : counters["layers"])
      found.push_back(layer["name"]);
    return found;
  }

  Backend backend{{.threads = 2}};
  Random random{1};
  Experts experts = random_experts(kShape, Format::q8_0, random);
};

TEST_F(WatchedLayers, ANameGivesTheModelAndTheNumberButNoFolders) {
  const std::pair<std::string, nlohmann::json> cases[] = {
      {"/home/me/model.gguf, layer 3", {"model.gguf, layer 3", "model.gguf", 3}},
      {"/models/layer 9/granite/, layer 12", {"granite, layer 12", "granite", 12}},
      {"/hub/models--ibm--granite-3.1/snapshots/0a1b, layer 0", {"granite-3.1, layer 0", "granite-3.1", 0}},
      {"/hub/models--ibm--granite/snapshots/0a1b/q4.gguf, layer 1", {"q4.gguf, layer 1", "q4.gguf", 1}},
      {"\xff.gguf, layer 2", {"\uFFFD.gguf, layer 2", "\uFFFD.gguf", 2}},
      {"layer 7", {"layer 7", nullptr, 7}},
      {"model.layers.5.mlp.experts", {"model.layers.5.mlp.experts", nullptr, 5}},
      {"/home/me/shared experts", {"shared experts", nullptr, nullptr}},
      {"", {"unnamed 1", nullptr, nullptr}}};
  for (const auto& [given, expected] : cases) {
    const Layer layer = load(given);
    const nlohmann::json entry = watched_counters()["layers"][0];
    EXPECT_EQ(nlohmann::json({entry["name"], entry["model"], entry["layer"]}), expected);
  }
}

TEST_F(WatchedLayers, NamesAreUniqueAndStayAsOtherLayersComeAndGo) {
  std::optional<Layer> first = load("/main/model.gguf, layer 0");
  std::optional<Layer> unnamed = load("");
  const Layer second = load("/draft/model.gguf, layer 0");
  const Layer other_unnamed = load("");
  EXPECT_EQ(names(),
            (std::vector<std::string>{"model.gguf, layer 0", "unnamed 1", "model.gguf, layer 0 #2", "unnamed 2"}));
  first.reset();
  unnamed.reset();
  first = load("/main/model.gguf, layer 0");
  EXPECT_EQ(names(), (std::vector<std::string>{"model.gguf, layer 0 #2", "unnamed 2", "model.gguf, layer 0"}));
}

TEST_F(WatchedLayers, MatricesAppearOnlyOnceTheyCompute) {
  const Matrices up = backend.pack(experts.up, kShape.experts, kShape.intermediate, kShape.hidden);
  experts.up = up.projection();
  const Layer layer = load("layer 0");
  Workload work(kShape, 1, random);
  layer.forward(work.batch());
  EXPECT_EQ(names(), std::vector<std::string>{"layer 0"});
  work.output.resize(std::size_t{kShape.top_k} * kShape.intermediate);
  up.multiply(work.batch());
  EXPECT_EQ(names(), (std::vector<std::string>{"unnamed 1", "layer 0"}));
}

TEST_F(WatchedLayers, APromptLeavesTheFiguresOfDecodingAlone) {
  const std::array layers{load("layer 0"), load("layer 1")};
  const auto run = [&](int tokens) {
    for (const Layer& layer : layers) layer.forward(Workload(kShape, tokens, random).batch());
    return watched_counters();
  };
  const nlohmann::json before = run(1);
  EXPECT_EQ(before["prompts"]["tokens_per_second"], nullptr);
  const nlohmann::json after = run(500);
  EXPECT_EQ(after["decoding"], before["decoding"]);
  EXPECT_EQ(after["layers"][1]["decoding"], before["layers"][1]["decoding"]);
  EXPECT_EQ(after["tokens"], 2 * 501);
  EXPECT_EQ(after["bytes_read"], backend.counters().bytes_read);
  EXPECT_EQ(after["layers"][1]["prompts"]["tokens"], 500);
  const nlohmann::json& decoding = after["decoding"];
  EXPECT_DOUBLE_EQ(decoding["gb_per_second"],
                   decoding["bytes_read"].get<double>() / decoding["computing_ns"].get<double>());
  EXPECT_DOUBLE_EQ(after["prompts"]["tokens_per_second"], 500e9 / after["prompts"]["computing_ns"].get<double>());
}

TEST_F(WatchedLayers, ACallIsDecodingWhileItsExpertsGetAtMostFourTokensEach) {
  const Layer layer = load("");
  const auto is_decoding = [&](int tokens, int used_experts, const std::uint8_t* skipped = nullptr) {
    Workload work(kShape, tokens, random);
    for (int slot = 0; std::int32_t & id : work.expert_ids) id = slot++ % used_experts;
    Batch batch = work.batch();
    batch.skipped_experts = skipped;
    const nlohmann::json before = watched_counters()["decoding"]["calls"];
    layer.forward(batch);
    return watched_counters()["decoding"]["calls"] != before;
  };
  EXPECT_TRUE(is_decoding(4, 2)) << "guessed tokens that all choose the same experts";
  EXPECT_FALSE(is_decoding(5, 2));
  EXPECT_TRUE(is_decoding(64, 32)) << "many sequences";
  EXPECT_FALSE(is_decoding(65, 32));
  const std::vector<std::uint8_t> all_on_gpu(kShape.experts, 1);
  EXPECT_TRUE(is_decoding(1, 2, all_on_gpu.data()));
  EXPECT_FALSE(is_decoding(500, 32, all_on_gpu.data()));
}

TEST_F(WatchedLayers, ATraceNamesALayerThatHasGone) {
  const std::string name = "a \"b\"\\\n\x01";
  backend.start_trace();
  load(name).forward(Workload(kShape, 7, random).batch());
  const Layer successor = load("another");
  const nlohmann::json events = nlohmann::json::parse(backend.stop_trace())["traceEvents"];
  const auto call = std::ranges::find_if(events, [](const nlohmann::json& event) { return event.contains("cat"); });
  ASSERT_NE(call, events.end());
  EXPECT_EQ((*call)["name"], name);
  EXPECT_EQ((*call)["args"]["tokens"], 7);
}

}  // namespace
}  // namespace hostmoe::test
