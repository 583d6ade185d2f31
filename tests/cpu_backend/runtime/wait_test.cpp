// The spin budget's rules, and that sleepers wake when they should and only then.
#include <linux/futex.h>
#include <sys/syscall.h>

#include <cstdlib>

#include "bench/runtime/futex_counter.hpp"
#include "cpu_backend/moe/engine.hpp"
#include "cpu_backend/runtime/worker_pool.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;
using runtime::Clock;
using runtime::SpinBudget;

class BudgetTest : public testing::Test {
 protected:
  BudgetTest() { budget.choose(std::nullopt); }

  void see(std::chrono::nanoseconds gap, int times) {
    for (int i = 0; i < times; ++i) budget.learn(gap);
  }

  SpinBudget budget;
  Clock::time_point now = Clock::time_point() + 1h;
};

TEST_F(BudgetTest, GrowsToSpanShortGapsButNoFurtherThanTheCap) {
  see(100ms, 20);
  see(400us, 1);
  EXPECT_EQ(budget.at(now), 800us);
  see(2ms, 1);
  EXPECT_EQ(budget.at(now), SpinBudget::kMost);
}

TEST_F(BudgetTest, ShrinksWhenGapsAreLong) {
  see(100ms, 20);
  EXPECT_EQ(budget.at(now), SpinBudget::kLeast);
}

TEST_F(BudgetTest, SpansEveryLayersGapDespiteALongOneForEachToken) {
  see(1100us, 1);
  for (int token = 0; token < 10; ++token) {
    see(20ms, 1);
    for (int layer = 0; layer < 60; ++layer) {
      ASSERT_GT(budget.at(now), 1100us);
      see(1100us, 1);
      see(5us, 2);
    }
  }
}

TEST_F(BudgetTest, IsZeroBrieflyForAPassingRivalAndLongForALastingOne) {
  budget.back_off(now, 3ms);
  EXPECT_EQ(budget.at(now + 2ms), 0ns);
  EXPECT_GT(budget.at(now + 3ms), 0ns);
  for (int slice = 0; slice < 6; ++slice) {
    while (budget.at(now) == 0ns) now += 1ms;
    budget.back_off(now += 6ms, 3ms);
  }
  EXPECT_EQ(budget.at(now + 249ms), 0ns);
  budget.back_off(now += 10s, 3ms);
  EXPECT_GT(budget.at(now + 3ms), 0ns);
}

TEST_F(BudgetTest, AFixedOneLearnsNothing) {
  SpinBudget fixed(7ms);
  fixed.learn(1s);
  fixed.learn(1us);
  EXPECT_EQ(fixed.at(now), 7ms);
}

TEST_F(BudgetTest, ASpinnerThatLosesItsCpuBacksOff) {
  const Clock::time_point start = Clock::now();
  const auto stall_once = [stalled = std::make_shared<bool>()] {
    if (!std::exchange(*stalled, true)) std::this_thread::sleep_for(2ms);
    return false;
  };
  EXPECT_FALSE(runtime::WaitPoint::spin(budget, start, stall_once));
  EXPECT_EQ(budget.at(start + 3ms), 0ns);
}

TEST(Naps, GrowWithTheWaitButWithinLimits) {
  for (const auto& [waited, nap] : {std::pair(0ms, 10us), {1000ms, 20'000us}, {100'000ms, 250'000us}}) {
    const Clock::time_point before = Clock::now();
    const Clock::time_point look = *runtime::time_of_next_look(before - waited);
    const Clock::time_point after = Clock::now();
    EXPECT_GE(look, before + nap);
    EXPECT_LE(look, after + nap + (after - before));
  }
}

class IdleWorkersTest : public testing::Test {
 protected:
  static constexpr int kWorkers = 70;  // more than one word of bits

  IdleWorkersTest() {
    for (int worker = 0; worker < kWorkers; ++worker) {
      threads.emplace_back([this, worker] {
        SpinBudget none;
        idle.wait(worker, none, [] { return false; });
      });
    }
    for (int worker = 0; worker < kWorkers; ++worker) {
      while (!idle.asleep(worker)) std::this_thread::yield();
    }
  }
  ~IdleWorkersTest() override { idle.wake_all(runtime::kNobody); }

  std::vector<int> sleepers() {
    std::vector<int> asleep;
    for (int worker = 0; worker < kWorkers; ++worker) {
      if (idle.asleep(worker)) asleep.push_back(worker);
    }
    return asleep;
  }

  runtime::IdleWorkers idle{kWorkers};
  std::vector<std::jthread> threads;
};

TEST_F(IdleWorkersTest, TheRelayReachesAllButTheExcepted) {
  idle.wake_all(3, 66);
  for (int worker = 0; worker < kWorkers; ++worker) {
    if (worker != 66) threads[worker].join();
  }
  EXPECT_EQ(sleepers(), std::vector{66});
}

TEST_F(IdleWorkersTest, OneIsWokenAndNotOnTheCallersCore) {
  idle.wake_one(0);
  threads[1].join();
  EXPECT_EQ(sleepers().size(), kWorkers - 1);
  EXPECT_TRUE(idle.asleep(0));
}

TEST(Idle, WorkersYieldSharedCoresOnlyBetweenCalls) {
  struct Probe : runtime::Job {
    bool next_phase(runtime::Phase& /*phase*/) override {
      yielded = pool->place().yields_cores();
      return false;
    }
    void run_tile(runtime::TileId /*tile*/) override {}
    runtime::WorkerPool* pool = nullptr;
    bool yielded = true;
  } probe;
  moe::Engine engine({});
  probe.pool = &engine.pool();
  EXPECT_FALSE(probe.pool->place().yields_cores());
  probe.pool->share_cores(true);
  probe.pool->run(probe);
  probe.pool->wait_for_jobs();
  EXPECT_FALSE(probe.yielded);
  EXPECT_TRUE(probe.pool->place().yields_cores());
  expect_workers_to_fall_silent();

  moe::Engine fixed({.spin_budget = 900us});
  fixed.pool().share_cores(true);
  EXPECT_FALSE(fixed.pool().place().yields_cores());
}

TEST(Idle, WorkersFallSilentAfterCallsAndTasks) {
  const Shape shape{64, 64, 4, 2};
  Random random(1);
  Workload work(shape, 3, random);
  Backend backend({.queue_shards = 0});
  const Layer layer = backend.load(random_experts(shape, Format::q8_0, random));
  layer.submit(work.batch()).wait();
  backend.queue().enqueue([] {}).wait();
  backend.queue().enqueue_in_order([] {}).wait();
  layer.forward(work.batch());
  expect_workers_to_fall_silent();
}

TEST(FutexCounter, CountsEachCallOnceAndKeepsItsResult) {
  const auto experiment = [](const bench::StartCounting& start, const bench::Finish& finish) {
    int word = 0;
    int refused = 0;
    start();
    for (int i = 0; i < 100; ++i) {
      refused += syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 1, nullptr) == -1 && errno == EAGAIN ? 1 : 0;
    }
    finish(refused);
  };
  EXPECT_EQ(bench::count_futex_calls(experiment), 1.0);
}

// Its tiles end only when every worker has begun one.
class Meeting final : public runtime::Job {
 public:
  explicit Meeting(int workers) : workers_(workers) {}

  bool next_phase(runtime::Phase& phase) override {
    phase.runs = workers_;
    return present_.exchange(0) == 0;
  }

  void run_tile(runtime::TileId /*tile*/) override {
    ++tiles;
    for (++present_; present_ < workers_;) std::this_thread::yield();
  }

  std::atomic<long> tiles{0};

 private:
  int workers_;
  std::atomic<int> present_{0};
};

// One submitter, which polls where it could work: another, or its own help, would cover up a lost wake-up. That shows
// as a hang.
void soak(long jobs, std::optional<std::chrono::microseconds> budget) {
  moe::Engine engine({.threads = 2, .spin_budget = budget});
  runtime::WorkerPool& pool = engine.pool();
  const auto longest_gap = std::chrono::nanoseconds(2 * budget.value_or(50us));
  Random random(jobs);
  Meeting meeting(2);
  long meetings = 0;
  std::atomic<long> tasks{0};
  const auto count = [&tasks] { ++tasks; };
  const auto poll = [](const auto& work) {
    while (!work.done()) std::this_thread::yield();
  };
  for (long job = 0; job < jobs; ++job) {
    // A long gap keeps an adaptive budget near its least.
    if (!budget && job % 16 == 0) std::this_thread::sleep_for(SpinBudget::kMost);
    const auto gap = std::chrono::nanoseconds(random() % longest_gap.count());
    for (const auto end = Clock::now() + gap; Clock::now() < end;) std::this_thread::yield();
    const auto kind = random() % 4;
    if (kind < 2) {
      kind == 0 ? pool.run(meeting) : pool.submit(meeting);
      poll(meeting);
      ++meetings;
    } else {
      auto callable = std::make_unique<detail::FunctionTask<const decltype(count)&>>(count);
      tasks::Task* task = kind == 2 ? engine.tasks().enqueue(std::move(callable))
                                    : engine.tasks().enqueue_in_order(std::move(callable));
      poll(*task);
      task->release();
    }
  }
  EXPECT_EQ(meeting.tiles, 2 * meetings);
  EXPECT_EQ(tasks, jobs - meetings);
}

long soak_jobs() {
  const char* text = std::getenv("HOSTMOE_SOAK_JOBS");  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return text != nullptr ? std::stol(text) : 10000;
}

TEST(Soak, NoJobIsLostWithGapsAroundAFixedBudget) { soak(soak_jobs(), 4us); }
TEST(Soak, NoJobIsLostWithGapsAroundTheAdaptiveBudget) { soak(soak_jobs() / 50, std::nullopt); }

}  // namespace
}  // namespace hostmoe::test
