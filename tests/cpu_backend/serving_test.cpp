// What a server needs beside right results: background calls, cancelling, counters and traces.
#include <latch>
#include <ranges>

#include "cpu_backend/moe/engine.hpp"
#include "tests/support/endless_call.hpp"
#include "tests/support/system.hpp"
#include "tests/support/trace.hpp"

namespace hostmoe::test {
namespace {

using namespace std::chrono_literals;

testing::AssertionResult was_cancelled(auto wait) {
  try {
    wait();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::cancelled ? testing::AssertionSuccess()
                                                : testing::AssertionFailure() << error.what();
  }
  return testing::AssertionFailure() << "it ran to its end";
}

class ServingTest : public testing::TestWithParam<int> {
 protected:
  static constexpr Shape kShape{96, 64, 6, 2};

  Future submit_endless(bool background) {
    if (!endless_) endless_.emplace(backend, random);
    return endless_->submit(background);
  }

  void expect_right_result(bool background = false) {
    std::ranges::fill(work.output, 0.0F);
    Batch batch = work.batch();
    batch.background = background;
    layer.forward(batch);
    EXPECT_LE(work.error(experts), kPreciseLimit);
  }

  Random random{5};
  Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work{kShape, 2, random};
  Backend backend{{.threads = GetParam()}};
  Layer layer = backend.load(experts, {.precise = true, .kernels = Kernels::builtin});

 private:
  std::optional<EndlessCall> endless_;
};

TEST_P(ServingTest, CallsAndTasksOvertakeABackgroundCall) {
  Future endless = submit_endless(true);
  EXPECT_FALSE(endless.wait_for(20ms));
  for (int call = 0; call < 20; ++call) expect_right_result();
  layer.submit(work.batch()).wait();
  backend.queue().enqueue_in_order([&] { expect_right_result(); }).get();
  backend.queue().enqueue([&] { expect_right_result(); }).get();
  EXPECT_FALSE(endless.ready());
  endless.cancel();
  EXPECT_TRUE(was_cancelled([&] { endless.wait(); }));
  expect_right_result(true);
}

TEST_P(ServingTest, ATimedWaitRunsNoTileOfALongCall) {
  Future endless = submit_endless(false);
  const Future behind = layer.submit(work.batch());
  backend.start_trace();
  EXPECT_FALSE(endless.wait_for(20ms));
  EXPECT_FALSE(behind.wait_for(20ms));
  const nlohmann::json trace = nlohmann::json::parse(backend.stop_trace());
  endless.cancel();
  const nlohmann::json& events = trace["traceEvents"];
  const auto caller = std::ranges::find_if(
      events, [](const auto& event) { return event["ph"] == "M" && event["args"]["name"] == "caller"; });
  ASSERT_NE(caller, events.end());
  for (const nlohmann::json& event : events) EXPECT_FALSE(event["ph"] == "X" && event["tid"] == (*caller)["tid"]);
}

TEST_P(ServingTest, AnOvertakenCallGivesTheSameBits) {
  for (const int tokens : {3, 3000}) {
    Workload prompt(kShape, tokens, random);
    layer.forward(prompt.batch());
    const std::vector<float> alone = prompt.output;
    for (int round = 0; round < 5; ++round) {
      std::ranges::fill(prompt.output, 0.0F);
      Batch batch = prompt.batch();
      batch.background = true;
      Future future = layer.submit(batch);
      while (!future.ready()) expect_right_result();
      future.wait();
      EXPECT_TRUE(same_bits(prompt.output, alone));
    }
  }
}

TEST_P(ServingTest, ALoadGoesOnBesideAnEndlessCallAndWithinATask) {
  backend.queue()
      .enqueue_in_order([&] {
        layer = backend.load(experts, {.precise = true});
        expect_right_result(true);
      })
      .get();
  const std::vector<int> some = {1, 2};
  layer.drop_experts(some);
  Future endless = submit_endless(false);
  layer.load_experts(experts, some);
  endless.cancel();
  expect_right_result();
}

// Unpinned, so that a waiting caller always takes the first worker's place.
TEST(CallerAtWork, ItHoldsUpNeitherATaskThatLoadsNorACallThatIsPolled) {
  constexpr Shape kShape{96, 64, 6, 2};
  Random random(12);
  const Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload token(kShape, 1, random);
  Workload prompt(kShape, 3000, random);
  Batch background = prompt.batch();
  background.background = true;
  for (const char* topology : {"pack:1 [numa] core:1 pu:1", "pack:2 [numa] core:1 pu:1"}) {
    Backend backend({.pin = false, .topology = topology});
    const Layer layer = backend.load(experts, {.precise = true});
    for (int round = 0; round < 10; ++round) {
      backend.queue().enqueue_in_order([&] { backend.load(experts).forward(background); });
      backend.queue().wait();

      const Future behind = layer.submit(background);
      backend.queue().enqueue_in_order([] {});
      layer.forward(token.batch());
      while (!behind.ready()) {
        for (const Future polled = layer.submit(token.batch()); !polled.wait_for(0ns);) std::this_thread::yield();
      }
    }
    EXPECT_LE(token.error(experts), kPreciseLimit);
  }
}

TEST(LoadInATask, ItEndsThoughAllTheWorkersOfAnotherNodeWaitForIt) {
  constexpr Shape kShape{256, 256, 4, 2};
  constexpr int kWorkers = 4;
  Random random(3);
  const Experts experts = random_experts(kShape, Format::q8_0, random);
  Backend backend({.pin = false, .topology = "pack:2 [numa] core:2 pu:1"});
  const Layer layer = backend.load(experts);
  for (const bool in_order : {false, true}) {
    std::latch has_begun(1);
    std::latch all_in_tasks(kWorkers);
    Workload token(kShape, 1, random);
    const auto load = [&] {
      has_begun.count_down();
      all_in_tasks.arrive_and_wait();
      backend.load(experts, {.precise = true}).forward(token.batch());
    };
    auto loading = in_order ? backend.queue().enqueue_in_order(load) : backend.queue().enqueue(load);
    has_begun.wait();
    for (int worker = 1; worker < kWorkers; ++worker) {
      backend.queue().enqueue([&, behind = Workload(kShape, 1, random)]() mutable {
        all_in_tasks.count_down();
        in_order ? layer.forward(behind.batch()) : loading.wait();
      });
    }
    backend.queue().wait();
    EXPECT_LE(token.error(experts), kPreciseLimit);
  }
}

TEST_P(ServingTest, TheBackgroundGoesOnWhileACallerWorksOnAnEndlessCall) {
  Workload prompt(kShape, 300, random);
  Batch batch = prompt.batch();
  batch.background = true;
  Future endless = submit_endless(false);
  std::jthread caller([&] { (void)endless.wait_for(1h); });
  for (int call = 0; call < 3; ++call) layer.forward(batch);
  endless.cancel();
  caller.join();
  EXPECT_LE(prompt.error(experts, 50), kPreciseLimit);
}

TEST_P(ServingTest, ACancelledCallLeavesTheQueueAndTheOthersKeepTheirOrder) {
  Future endless = submit_endless(false);
  Workload skipped = work;
  std::ranges::fill(skipped.output, 0.0F);
  Future before = layer.submit(work.batch());
  Future queued = layer.submit(skipped.batch());
  TaskFuture<bool> after = backend.queue().enqueue_in_order([&] { return before.ready(); });
  queued.cancel();
  EXPECT_TRUE(was_cancelled([&] { queued.wait(); }));
  EXPECT_FALSE(before.ready());
  endless.cancel();
  EXPECT_TRUE(after.get());
  backend.queue().wait();
  before.cancel();  // It is too late for that.
  before.wait();
  EXPECT_LE(work.error(experts), kPreciseLimit);
  EXPECT_EQ(std::ranges::count(skipped.output, 0.0F), std::ssize(skipped.output));
  EXPECT_TRUE(was_cancelled([&] { endless.wait(); }));
}

TEST_P(ServingTest, CancellingAtAnyMomentSpoilsNoLaterCall) {
  for (int round = 0; round < 300; ++round) {
    Batch batch = work.batch();
    batch.background = round % 2 == 0;
    Future future = layer.submit(batch);
    (void)future.wait_for(std::chrono::nanoseconds(random() % 30'000));
    future.cancel();
    future = {};
    expect_right_result(batch.background);
  }
}

TEST_P(ServingTest, ShutdownCanDropWhatIsQueued) {
  Future behind = submit_endless(true);
  Future endless = submit_endless(false);
  Future queued = layer.submit(work.batch());
  TaskFuture<void> task = backend.queue().enqueue_in_order([] {});
  backend.cancel_and_shut_down();
  for (Future* future : {&behind, &endless, &queued}) EXPECT_TRUE(was_cancelled([&] { future->wait(); }));
  EXPECT_TRUE(was_cancelled([&] { task.get(); }));
}

TEST_P(ServingTest, ACallCanAddToItsOutput) {
  for (const int tokens : {1, 70, 700}) {
    Workload sum(kShape, tokens, random);
    layer.forward(sum.batch());
    std::vector<float> expected = sum.output;
    std::ranges::transform(expected, sum.hidden_states, expected.begin(), std::plus<>());
    Batch batch = sum.batch();
    batch.output = sum.hidden_states.data();
    batch.adds_to_output = true;
    layer.forward(batch);
    EXPECT_TRUE(same_bits(sum.hidden_states, expected));
    EXPECT_TRUE(fails_with([&] { layer.forward_slots(batch); }, {"cannot add"}));
  }
}

TEST_P(ServingTest, AnOutputThatOverlapsAnInputIsRefused) {
  const auto refused = [&](std::string_view name, auto change) {
    Batch batch = work.batch();
    change(batch);
    return fails_with([&] { layer.forward(batch); }, {"overlaps", name}) &&
           fails_with([&] { (void)layer.submit(batch); }, {"overlaps", name}) &&
           fails_with([&] { layer.enqueue(batch, Stream(nullptr)); }, {"overlaps", name});
  };
  float* last = &work.output.back();
  EXPECT_TRUE(refused("hidden_states", [](Batch& batch) { batch.hidden_states = {batch.output.data, DType::bf16}; }));
  EXPECT_TRUE(refused("hidden_states", [&](Batch& batch) { batch.hidden_states = last; }));
  EXPECT_TRUE(refused("expert_ids", [&](Batch& batch) { batch.expert_ids.data = last; }));
  EXPECT_TRUE(refused("router_weights", [&](Batch& batch) { batch.router_weights = last; }));
  EXPECT_TRUE(refused("skipped", [&](Batch& batch) { batch.skipped_experts = reinterpret_cast<std::uint8_t*>(last); }));
  Batch slots = work.batch();
  slots.output = work.hidden_states.data();
  EXPECT_TRUE(fails_with([&] { layer.forward_slots(slots); }, {"overlaps"}));
}

TEST_P(ServingTest, CountersAddUpOverLayersAndStandStillWhenIdle) {
  backend.load(experts).forward(work.batch());
  std::latch held(1);
  backend.queue().enqueue_in_order([&] { held.wait(); });
  Future queued = layer.submit(work.batch());
  std::this_thread::sleep_for(5ms);
  held.count_down();
  queued.wait();

  const Counters own = layer.counters();
  EXPECT_EQ(own.calls, 1);
  EXPECT_EQ(own.tokens, 2);
  EXPECT_EQ(own.bytes_read, work.active_experts() * (3 * experts.up.data.size() / kShape.experts));
  EXPECT_GE(own.queued_ns, 5'000'000) << "it cannot have begun before the task ended";
  EXPECT_GT(own.computing_ns, 0);

  expect_workers_to_fall_silent();
  const Counters all = backend.counters();
  EXPECT_EQ(all.calls, 2);
  EXPECT_EQ(all.bytes_read, 2 * own.bytes_read);
  EXPECT_EQ(all.sleeps, all.wake_ups + GetParam());
  backend.queue().enqueue([] {}).get();
  EXPECT_GT(backend.counters().wake_ups, all.wake_ups);
}

TEST_P(ServingTest, ATraceHasTheCallsBetweenItsStartAndItsEnd) {
  expect_right_result();
  backend.start_trace();
  expect_right_result();
  expect_right_result(true);
  const std::multiset<std::string> names = span_names(backend.stop_trace());
  EXPECT_EQ(names.count("call"), 2);
  EXPECT_GE(names.count("down"), 4) << "each call has the phase, and at least one tile of it";
  expect_right_result();
  EXPECT_TRUE(span_names(backend.stop_trace()).empty());
}

INSTANTIATE_TEST_SUITE_P(, ServingTest, testing::Values(1, 2, 5), testing::PrintToStringParamName());

TEST(Counters, ThoseOfManyLayersThatComeAndGoKeepTheirOrder) {
  constexpr std::uint64_t kLayers = 300'000;  // If each looked at all before it, this would take minutes.
  moe::MeterList meters;
  std::vector<std::shared_ptr<moe::Meter>> kept;
  for (std::uint64_t layer = 0; layer < kLayers; ++layer) {
    kept.push_back(meters.add("", moe::MeterList::Listed::at_once));
    kept.back()->add(moe::Load::decoding, {.calls = layer});
    (void)meters.add("layer 0", moe::MeterList::Listed::at_once);
  }
  const std::vector<moe::LayerReading> counters = meters.read_layers();
  ASSERT_EQ(counters.size(), kLayers);
  for (std::uint64_t layer = 0; layer < kLayers; ++layer) ASSERT_EQ(counters[layer].reading.all.calls, layer);
}

TEST(WhileWaiting, ItsExceptionEndsALoadOrACallThatIsHeldUp) {
  constexpr Shape kShape{96, 64, 6, 2};
  Random random(4);
  const Experts experts = random_experts(kShape, Format::q8_0, random);
  Workload work(kShape, 2, random);
  int checks_left = std::numeric_limits<int>::max();
  Backend backend({.threads = 2, .while_waiting = [&] {
                     if (--checks_left == 0) throw std::range_error("interrupted");
                   }});
  Layer layer = backend.load(experts, {.precise = true, .left_out = {1}});
  EndlessCall endless(backend, random);
  const std::vector<int> missing = {1};
  for (const bool background : {false, true}) {
    const Future ahead = endless.submit(background);
    Batch batch = work.batch();
    batch.background = background;
    std::vector<std::function<void()>> held_up = {[&] { (void)backend.load(experts); }, [&] { layer.forward(batch); }};
    if (background) held_up.emplace_back([&] { layer.load_experts(experts, missing); });
    for (const auto& action : held_up) {
      checks_left = 2;
      EXPECT_THROW(action(), std::range_error);
    }
    EXPECT_FALSE(ahead.ready());
    ahead.cancel();
  }
  checks_left = std::numeric_limits<int>::max();
  layer.load_experts(experts, missing);
  layer.forward(work.batch());
  EXPECT_LE(work.error(experts), kPreciseLimit);
}

}  // namespace
}  // namespace hostmoe::test
