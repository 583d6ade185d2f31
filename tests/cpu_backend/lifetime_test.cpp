// Seeded races between submitting, waiting and shutting down, and what fork() and exit() do to a backend.
#include <sys/wait.h>

#include <latch>

#include "tests/support/system.hpp"

namespace {
bool in_child = false;
}  // namespace

// A child cannot free what it inherits.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer's own name
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() { return in_child ? 1 : 0; }

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;

class LifetimeTest : public testing::Test {
 protected:
  static constexpr Shape kShape{64, 64, 4, 2};
  static inline const LayerOptions kBuiltIn{.kernels = Kernels::builtin};

  LifetimeTest() {
    Backend({.threads = 1}).load(experts, kBuiltIn).forward(work.batch());
    expected = std::exchange(work.output, std::vector<float>(work.output.size()));
  }

  Random random{4};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work{kShape, 2, random};
  std::vector<float> expected;
};

// One thread's part in a race. All that was accepted must run exactly once, and in order where that was asked for.
class Racer {
 public:
  Racer(TaskQueue queue, const Layer& layer, const Workload& work, const std::vector<float>& expected)
      : queue_(std::move(queue)), layer_(layer), work_(work), expected_(expected) {}

  void race(Random random, std::atomic<int>& steps) {
    const auto step_for_ever = [&] {
      for (; true; ++steps) step(random);
    };
    EXPECT_TRUE(fails_with(step_for_ever, {"shut down"}));
    for (TaskFuture<void>& future : futures_) future.get();
    EXPECT_EQ(ran_, accepted_);
    EXPECT_EQ(ran_in_order_, accepted_in_order_);
  }

 private:
  void step(Random& random) {
    switch (random() % 8) {
      case 0:
      case 1:
        futures_.push_back(queue_.enqueue([this] { ++ran_; }));
        ++accepted_;
        break;
      case 2:
      case 3:
        futures_.push_back(queue_.enqueue_in_order([this, turn = accepted_in_order_] {
          EXPECT_EQ(ran_in_order_, turn);
          ++ran_in_order_;
        }));
        ++accepted_in_order_;
        break;
      case 4: return call_layer(random() % 2 == 0);
      case 5: return futures_.empty() ? void() : futures_[random() % futures_.size()].wait();
      case 6: return wait_for_all_but(static_cast<int>(random() % 3));
      default: std::this_thread::sleep_for(std::chrono::microseconds(random() % 100));
    }
  }

  // The arrays are freed as soon as the call returns.
  void call_layer(bool blocking) const {
    Workload own = work_;
    blocking ? layer_.forward(own.batch()) : layer_.submit(own.batch()).wait();
    EXPECT_TRUE(same_bits(own.output, expected_));
  }

  void wait_for_all_but(int newest) const {
    queue_.wait(newest);
    EXPECT_EQ(ran_, accepted_);
    EXPECT_GE(ran_in_order_, accepted_in_order_ - newest);
  }

  TaskQueue queue_;
  const Layer& layer_;
  const Workload& work_;
  const std::vector<float>& expected_;
  std::vector<TaskFuture<void>> futures_;
  int accepted_ = 0;
  int accepted_in_order_ = 0;
  std::atomic<int> ran_{0};
  std::atomic<int> ran_in_order_{0};
};

// --gtest_shuffle --gtest_repeat=N gives other seeds.
TEST_F(LifetimeTest, ShutdownRacesSubmittersAndWaiters) {
  const int first_seed = GTEST_FLAG_GET(shuffle) ? 1000 * testing::UnitTest::GetInstance()->random_seed() : 0;
  for (int seed = first_seed; seed < first_seed + 150; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random choices(seed);
    BackendOptions options{.threads = static_cast<int>(1 + choices() % 4),
                           .queue_shards = static_cast<int>(choices() % 4),
                           .queue_capacity = static_cast<int>(1 + choices() % 6)};
    if (choices() % 2 == 0) options.spin_budget = std::chrono::microseconds(choices() % 30);
    if (choices() % 4 == 0) options.topology = "pack:2 [numa] core:2 pu:1";
    Backend backend(options);
    const Layer layer = backend.load(experts, kBuiltIn);
    std::atomic<int> steps{0};
    std::vector<std::jthread> threads;
    for (auto racers = 1 + choices() % 4; racers > 0; --racers) {
      threads.emplace_back([&, queue = backend.queue(), own_seed = choices()] {
        Racer(queue, layer, work, expected).race(Random(own_seed), steps);
      });
    }
    for (const auto until = static_cast<int>(choices() % 400); steps < until;) std::this_thread::sleep_for(50us);
    threads.emplace_back([&] { backend.shut_down(); });
    backend.shut_down();
  }
}

TEST_F(LifetimeTest, AThousandBackendsComeAndGoWithWorkPending) {
  for (int cycle = 0; cycle < 1000; ++cycle) {
    std::ranges::fill(work.output, 0.0F);
    Future call;
    TaskFuture<int> task;
    {
      Backend brief({.threads = 1 + cycle % 3});
      call = brief.load(experts, kBuiltIn).submit(work.batch());
      task = brief.queue().enqueue([cycle] { return cycle; });
    }
    ASSERT_TRUE(call.ready() && task.ready());
    ASSERT_EQ(task.get(), cycle);
    ASSERT_TRUE(same_bits(work.output, expected));
  }
}

// The child passes if `check` returns true and exit() then returns.
template <class Check>
testing::AssertionResult passes_in_child(Check check) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    in_child = true;
    alarm(60);
    std::exit(check() ? 0 : 1);  // NOLINT(concurrency-mt-unsafe): what it does is the subject
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0 ? testing::AssertionSuccess() : testing::AssertionFailure() << "wait status " << status;
}

TEST_F(LifetimeTest, AChildGetsErrorsAndExitsWhateverTheParentWasDoing) {
  static std::optional<Backend> backend;  // the child's exit() destroys it
  std::optional<Layer> layer = backend.emplace().load(experts, kBuiltIn);
  std::optional<TaskQueue> queue = backend->queue();
  {
    const std::jthread caller([&, own = work](const std::stop_token& stop) mutable {
      Random gaps(1);
      while (!stop.stop_requested()) {
        layer->forward(own.batch());
        layer->submit(own.batch()).wait();
        if (gaps() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(gaps() % 4000));
      }
    });
    for (int round = 0; round < 60; ++round) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
      ASSERT_TRUE(passes_in_child([&] {
        const auto refused = [](auto action) { return static_cast<bool>(fails_with(action, {"fork"})); };
        const bool all_refused =
            refused([&] { layer->forward(work.batch()); }) && refused([&] { (void)layer->submit(work.batch()); }) &&
            refused([&] { layer->join(Stream(nullptr)); }) && refused([&] { (void)backend->load(experts); }) &&
            refused([&] { backend->shut_down(); }) && refused([&] { queue->enqueue([] {}); }) &&
            refused([&] { queue->wait(); });
        layer.reset();
        queue.reset();
        return all_refused;
      })) << "round "
          << round;
    }
  }
  layer->forward(work.batch());
  EXPECT_TRUE(same_bits(work.output, expected));
  backend.reset();
}

TEST_F(LifetimeTest, AChildCannotWaitForThePendingWorkOfItsParent) {
  std::latch began(1), gate(1);
  Backend backend;
  const Layer layer = backend.load(experts, kBuiltIn);
  TaskFuture<void> task = backend.queue().enqueue_in_order([&] {
    began.count_down();
    gate.wait();
  });
  Future call = layer.submit(work.batch());
  began.wait();
  EXPECT_TRUE(passes_in_child([&] {
    const bool refused = task.ready() && call.ready() && fails_with([&] { task.get(); }, {"fork"}) &&
                         fails_with([&] { call.wait(); }, {"fork"});
    task = {};
    call = {};
    return refused;
  }));
  gate.count_down();
  call.wait();
  EXPECT_TRUE(same_bits(work.output, expected));
}

TEST_F(LifetimeTest, AChildCanMakeABackendOfItsOwn) {
  const Backend inherited;
  EXPECT_TRUE(passes_in_child([&] {
    Backend().load(experts).forward(work.batch());
    return same_bits(work.output, expected);
  }));
}

// NOLINTBEGIN(concurrency-mt-unsafe): what exit() does is the subject
class ExitDeathTest : public LifetimeTest {
 protected:
  ExitDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  [[noreturn]] void exit_with_calls_pending(Backend& backend) {
    const Layer layer = backend.load(experts, kBuiltIn);
    std::vector<Future> calls;
    for (int i = 0; i < 1000; ++i) calls.push_back(layer.submit(work.batch()));
    std::exit(3);
  }
};

TEST_F(ExitDeathTest, WorkIsPendingOnABackendThatIsNeverDestroyed) {
  const auto leave = [this] {
    Backend backend;
    backend.queue().enqueue([] { std::this_thread::sleep_for(1h); });
    exit_with_calls_pending(backend);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(3), "");
}

TEST_F(ExitDeathTest, WorkIsPendingOnAStaticBackend) {
  const auto leave = [this] {
    static Backend backend;
    exit_with_calls_pending(backend);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(3), "");
}

TEST_F(ExitDeathTest, ATaskCallsExit) {
  const auto leave = [] {
    static Backend backend;
    backend.queue().enqueue([] { std::exit(3); }).wait();
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(3), "");
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace hostmoe::test
