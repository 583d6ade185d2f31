// The files that HOSTMOE_WATCH offers.
#include <fcntl.h>

#include <latch>

#include "tests/support/system.hpp"
#include "tests/support/trace.hpp"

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
  ASSERT_EQ(files.size(), 2);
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

class WatchedFolder : public testing::Test {
 protected:
  WatchedFolder() { std::filesystem::create_directory(folder_.path()); }

  // The counters come first, and then the trace.
  [[nodiscard]] std::set<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder_.path()), {}};
  }

 private:
  TemporaryFile folder_{"watched"};
  Variable variable_{"HOSTMOE_WATCH", folder_.path().c_str()};
};

TEST_F(WatchedFolder, ReadersAtOnceGetAWholeAnswerEach) {
  const Backend backend({.threads = 1});
  std::vector<std::jthread> readers;
  int answers = 200;
  for (const std::filesystem::path& file : files()) {
    for (int reader = 0; reader < 4; ++reader) {
      readers.emplace_back([file, answers] {
        for (int answer = 0; answer < answers; ++answer) ASSERT_TRUE(nlohmann::json::accept(std::ifstream(file)));
      });
    }
    answers = 1;  // A trace takes a second.
  }
}

TEST_F(WatchedFolder, AReaderDuringShutdownGetsAWholeAnswerOrNoFileAndNothingLeaks) {
  const auto descriptors = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); };
  (void)Backend({.threads = 1});
  const auto before = descriptors();
  for (int round = 0; round < 50; ++round) {
    std::latch reading(2);
    std::vector<std::jthread> readers;
    Backend backend({.threads = 1});
    for (const std::filesystem::path& file : files()) {
      readers.emplace_back([&reading, file] {
        reading.count_down();
        while (std::ifstream opened{file}) ASSERT_TRUE(nlohmann::json::accept(opened));
      });
    }
    reading.wait();
  }
  EXPECT_EQ(descriptors(), before);
  EXPECT_TRUE(files().empty());
}

TEST_F(WatchedFolder, ShutdownLeavesTheProgramItsOwnTrace) {
  Backend backend({.threads = 1});
  backend.start_trace();
  backend.queue().enqueue_in_order([] {}).get();
  backend.shut_down();
  EXPECT_EQ(span_names(backend.stop_trace()).count("task"), 1);
}

}  // namespace
}  // namespace hostmoe::test
