// The contract of TaskQueue and TaskFuture, for each shard count and with one worker or several.
#include <future>
#include <latch>
#include <mutex>
#include <numeric>

#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;

// Long enough that something which wrongly goes ahead will usually have done so.
void give_others_time() { std::this_thread::sleep_for(20ms); }

class TaskQueueTest : public testing::TestWithParam<std::tuple<int, int>> {
 protected:
  static constexpr int kCapacity = 8;
  static constexpr Shape kShape{64, 64, 4, 2};

  // Until the gate opens.
  void occupy_workers(int wanted) {
    for (int i = 0; i < wanted; ++i) {
      queue.enqueue([this] {
        ++occupied;
        gate.wait();
      });
    }
    while (occupied < wanted) std::this_thread::yield();
  }

  std::vector<float> expected_output() {
    Workload copy = work;
    layer.forward(copy.batch());
    return copy.output;
  }

  std::latch gate{1};
  std::atomic<int> occupied{0};
  std::atomic<int> count{0};
  Random random{3};
  Workload work{kShape, 3, random};
  int workers = std::get<0>(GetParam());
  BackendOptions options{.threads = workers, .queue_shards = std::get<1>(GetParam()), .queue_capacity = kCapacity};
  Backend backend{options};
  TaskQueue queue = backend.queue();
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Layer layer = backend.load(experts);
};

int seven() { return 7; }

TEST_P(TaskQueueTest, AnyCallableGivesItsResult) {
  EXPECT_EQ(queue.enqueue(seven).get(), 7);
  EXPECT_EQ(*queue.enqueue([owned = std::make_unique<int>(5)]() mutable { return std::move(owned); }).get(), 5);
  EXPECT_EQ(&queue.enqueue_in_order([this]() -> std::atomic<int>& { return count; }).get(), &count);
  const std::function<std::string()> copied = [] { return "text"; };
  EXPECT_EQ(queue.enqueue(copied).get(), copied());

  TaskFuture<void> future = queue.enqueue([] {});
  future.get();
  EXPECT_TRUE(future.ready());
  EXPECT_TRUE(fails_with([&] { future.get(); }, {"empty"}));
}

TEST_P(TaskQueueTest, AnExceptionReachesItsFutureAndTheWorkerLivesOn) {
  for (int i = 0; i < 2 * workers; ++i) {
    EXPECT_THROW(queue.enqueue([] { throw std::out_of_range("task"); }).get(), std::out_of_range);
    EXPECT_THROW(queue.enqueue_in_order([]() -> int { throw 42; }).get(), int);
  }
  occupy_workers(workers);
  gate.count_down();
}

TEST_P(TaskQueueTest, CapturesAreGoneWhenTheFutureIsReady) {
  const auto shared = std::make_shared<int>();
  const TaskFuture<void> future = queue.enqueue([shared] { throw Error(ErrorKind::other, "even so"); });
  future.wait();
  EXPECT_EQ(shared.use_count(), 1);
}

TEST_P(TaskQueueTest, TheStartHookRunsOnEachWorkerAndTasksRunNowhereElse) {
  static thread_local int own_index = -1;
  std::vector<int> starts(workers);
  options.on_worker_start = [&](int worker) { ++starts.at(own_index = worker); };
  const Backend hooked(options);
  EXPECT_EQ(starts, std::vector(workers, 1));
  for (int i = 0; i < 100; ++i) {
    auto unordered = hooked.queue().enqueue([] { return own_index; });
    auto in_order = hooked.queue().enqueue_in_order([] { return own_index; });
    hooked.queue().wait();
    ASSERT_TRUE(unordered.ready() && in_order.ready());
    ASSERT_GE(std::min(unordered.get(), in_order.get()), 0);
  }
}

TEST_P(TaskQueueTest, AFailingStartHookFailsTheConstructor) {
  options.on_worker_start = [this](int worker) {
    if (worker == workers - 1) throw std::domain_error("no such device");
  };
  EXPECT_THROW(Backend{options}, std::domain_error);
}

TEST_P(TaskQueueTest, AFullQueueHoldsTheSubmitterBack) {
  occupy_workers(workers);
  std::atomic<int> unordered{0};
  std::atomic<int> in_order{0};
  {
    const std::jthread first([&] {
      for (; unordered < 5 * kCapacity; ++unordered) queue.enqueue([this] { ++count; });
    });
    const std::jthread second([&] {
      for (; in_order < 5 * kCapacity; ++in_order) queue.enqueue_in_order([this] { ++count; });
    });
    while (unordered < kCapacity || in_order < kCapacity) std::this_thread::yield();
    give_others_time();
    EXPECT_EQ(unordered, kCapacity);
    EXPECT_EQ(in_order, kCapacity);
    gate.count_down();
  }
  queue.wait();
  EXPECT_EQ(count, 10 * kCapacity);
}

TEST_P(TaskQueueTest, AFullQueueHoldsLayerCallsBack) {
  queue.enqueue_in_order([this] { gate.wait(); });
  const std::jthread submitter([&] {
    std::vector<Future> calls;
    for (; count < 3 * kCapacity; ++count) calls.push_back(layer.submit(work.batch()));
  });
  while (count < kCapacity - 1) std::this_thread::yield();
  give_others_time();
  EXPECT_EQ(count, kCapacity - 1);
  gate.count_down();
}

TEST_P(TaskQueueTest, InOrderTasksTakeTurnsWithLayerCalls) {
  const std::vector<float> expected = expected_output();
  for (int round = 0; round < 50; ++round) {
    queue.enqueue_in_order([this] { std::ranges::fill(work.output, 0.0F); });
    const Future call = layer.submit(work.batch());
    ASSERT_TRUE(same_bits(queue.enqueue_in_order([this] { return work.output; }).get(), expected));
  }
}

TEST_P(TaskQueueTest, AWaitCanLeaveTheNewestPending) {
  const TaskFuture<void> unordered = queue.enqueue(give_others_time);
  unordered.wait();
  const TaskFuture<void> older = queue.enqueue_in_order(give_others_time);
  const TaskFuture<void> newer = queue.enqueue_in_order([this] { gate.wait(); });
  const Future newest = layer.submit(work.batch());
  queue.wait(1000);
  queue.wait(2);
  EXPECT_TRUE(older.ready());
  EXPECT_FALSE(newer.ready() || newest.ready());
  gate.count_down();
  queue.wait();
  EXPECT_TRUE(newest.ready());
}

TEST_P(TaskQueueTest, NoShardStrandsWorkWhileAWorkerIsFree) {
  occupy_workers(workers - 1);
  for (int submitter = 0; submitter < 8; ++submitter) {
    const std::jthread thread([this] {
      for (int i = 0; i < 50; ++i) queue.enqueue([this] { ++count; });
      queue.enqueue([] {}).wait();
    });
  }
  while (count < 8 * 50) std::this_thread::yield();
  gate.count_down();
}

TEST_P(TaskQueueTest, EndlessWorkOfOneKindStarvesNoOther) {
  std::atomic<bool> stop{false};
  std::function<void()> unordered = [&] {
    if (!stop) queue.enqueue(unordered);
  };
  std::function<void()> in_order = [&] {
    if (!stop) queue.enqueue_in_order(in_order);
  };
  in_order();
  for (int i = 0; i < workers; ++i) unordered();
  for (int submitter = 0; submitter < 4; ++submitter) {
    EXPECT_EQ(std::async([this] { return queue.enqueue(seven).get(); }).get(), 7);
    layer.submit(work.batch()).wait();
    queue.wait();
  }
  stop = true;
  backend.shut_down();
}

TEST_P(TaskQueueTest, TasksMayEnqueueBeyondTheCapacityAndWaitForEachOther) {
  std::function<int(int)> leaves = [&](int depth) {
    if (depth == 0) return 1;
    std::vector<TaskFuture<int>> children;
    for (int i = 0; i < 2 * kCapacity; ++i) children.push_back(queue.enqueue([&, depth] { return leaves(depth - 1); }));
    int sum = 0;
    for (TaskFuture<int>& child : children) sum += child.get();
    return sum;
  };
  EXPECT_EQ(queue.enqueue([&] { return leaves(3); }).get(), 8 * kCapacity * kCapacity * kCapacity);
  EXPECT_EQ(queue.enqueue_in_order([&] { return leaves(2); }).get(), 4 * kCapacity * kCapacity);
  EXPECT_EQ(queue.enqueue([&] { return queue.enqueue_in_order(seven).get(); }).get(), 7);
}

TEST_P(TaskQueueTest, TasksMayLoadAndCallLayers) {
  const std::vector<float> expected = expected_output();
  const auto call = [this] {
    Workload own = work;
    backend.load(experts).forward(own.batch());
    std::ranges::fill(own.output, 0.0F);
    layer.submit(own.batch()).wait();
    return own.output;
  };
  std::vector<TaskFuture<std::vector<float>>> outputs;
  for (int i = 0; i < 30; ++i) outputs.push_back(i % 3 == 0 ? queue.enqueue_in_order(call) : queue.enqueue(call));
  backend.shut_down();
  for (auto& output : outputs) EXPECT_TRUE(same_bits(output.get(), expected));
}

TEST_P(TaskQueueTest, WhatCouldOnlyHangIsRefused) {
  const auto refused = [](auto future, std::string_view cause) { return fails_with([&] { future.get(); }, {cause}); };
  EXPECT_TRUE(refused(queue.enqueue([this] { queue.wait(); }), "its own queue"));
  EXPECT_TRUE(refused(queue.enqueue([this] { backend.shut_down(); }), "its own backend"));
  EXPECT_TRUE(refused(queue.enqueue_in_order([this] { queue.enqueue_in_order([] {}).wait(); }), "comes after it"));

  const TaskFuture<void> caller = queue.enqueue([this] {
    ++occupied;
    gate.wait();
    layer.forward(work.batch());
  });
  while (occupied == 0) std::this_thread::yield();
  TaskFuture<void> earlier = queue.enqueue_in_order([&] { caller.wait(); });
  gate.count_down();
  EXPECT_TRUE(refused(std::move(earlier), "comes after it"));
  caller.wait();
}

TEST_P(TaskQueueTest, ShutdownFinishesWhatWasAcceptedAndRefusesTheRest) {
  std::vector<TaskFuture<int>> futures;
  futures.push_back(queue.enqueue([] { return give_others_time(), 7; }));
  for (int i = 0; i < kCapacity; ++i)
    futures.push_back(i % 2 == 0 ? queue.enqueue(seven) : queue.enqueue_in_order(seven));
  backend = Backend({.threads = 1});
  for (TaskFuture<int>& future : futures) {
    EXPECT_TRUE(future.ready());
    EXPECT_EQ(future.get(), 7);
  }
  EXPECT_TRUE(fails_with([&] { queue.enqueue(seven); }, {"shut down"}));
  EXPECT_TRUE(fails_with([&] { queue.enqueue_in_order(seven); }, {"shut down"}));
  queue.wait();
}

TEST_P(TaskQueueTest, ShutdownReleasesASubmitterThatWaitsForRoom) {
  occupy_workers(workers);
  std::jthread submitter([this] {
    EXPECT_TRUE(fails_with(
        [this] {
          while (true) queue.enqueue([this] { ++count; });
        },
        {"shut down"}));
    gate.count_down();
  });
  give_others_time();
  backend.shut_down();
  EXPECT_LE(count, kCapacity);
}

TEST_P(TaskQueueTest, ATaskMayDropTheLastReferenceToItsBackend) {
  auto owner = std::make_shared<Backend>(options);
  const TaskQueue doomed = owner->queue();
  const TaskFuture<void> dropped = doomed.enqueue([this, owner] { gate.wait(); });
  owner.reset();
  gate.count_down();
  dropped.wait();
  while (std::ssize(worker_folders()) > workers) std::this_thread::yield();
  EXPECT_TRUE(fails_with([&] { doomed.enqueue(seven); }, {"shut down"}));
}

INSTANTIATE_TEST_SUITE_P(, TaskQueueTest,
                         testing::Values(std::tuple(1, 1), std::tuple(2, 1), std::tuple(2, 5), std::tuple(7, 0)),
                         [](const auto& test) {
                           return "threads_" + std::to_string(std::get<0>(test.param)) + "_shards_" +
                                  std::to_string(std::get<1>(test.param));
                         });

// The parent runs the child itself. The other worker must skip the child's place in the shard and stay free, while a
// wait must still count the child as unfinished.
TEST(TaskQueueBorrowing, AChildRunByItsParentHoldsUpNoOtherWorker) {
  Backend backend({.threads = 2});
  const TaskQueue queue = backend.queue();
  std::latch blocker_began(1), child_began(1), released(1);
  std::atomic<bool> child_ended{false};
  queue.enqueue([&] {
    blocker_began.count_down();
    child_began.wait();
  });
  blocker_began.wait();
  queue.enqueue([&] {
    const auto child = [&] {
      child_began.count_down();
      released.wait();
      give_others_time();
      child_ended = true;
    };
    queue.enqueue(child).get();
  });
  child_began.wait();
  queue.enqueue([&] { released.count_down(); });
  queue.wait();
  EXPECT_TRUE(child_ended);
}

TEST(TaskQueueCycles, OneThroughAChainOfTasksIsRefusedToo) {
  const Shape shape{64, 64, 4, 2};
  Random random(1);
  Workload work(shape, 1, random);
  for (const int threads : {2, 3}) {
    Backend backend({.threads = threads});
    const Layer layer = backend.load(random_experts(shape, Format::q8_0, random));
    const TaskQueue queue = backend.queue();
    std::latch began(2), gate(1);
    const TaskFuture<void> caller = queue.enqueue([&] {
      began.arrive_and_wait();
      gate.wait();
      layer.forward(work.batch());
    });
    const TaskFuture<void> link = queue.enqueue([&] {
      began.arrive_and_wait();
      caller.wait();
    });
    began.wait();
    TaskFuture<void> earlier = queue.enqueue_in_order([&] { link.wait(); });
    gate.count_down();
    EXPECT_TRUE(fails_with([&] { earlier.get(); }, {"comes after it"}));
    link.wait();
  }
}

TEST(TaskQueueOptions, BadValuesAreNamed) {
  EXPECT_TRUE(fails_with([] { Backend({.queue_shards = -1}); }, {"queue_shards", "-1"}));
  EXPECT_TRUE(fails_with([] { Backend({.queue_capacity = 0}); }, {"queue_capacity", "0"}));
  EXPECT_TRUE(fails_with([] { Backend({.queue_shards = 4096, .queue_capacity = 1 << 20}); }, {"queue_capacity"}));
  EXPECT_TRUE(fails_with([] { Backend({.spin_budget = -1us}); }, {"spin_budget", "-1"}));
}

}  // namespace
}  // namespace hostmoe::test
