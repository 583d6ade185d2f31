// How a worker divides itself among tasks, background tiles, calls and the doorbell.
#include <functional>
#include <latch>
#include <thread>

#include "tests/support/no_tasks.hpp"
#include "tests/support/runtime_jobs.hpp"

namespace hostmoe::test {
namespace {

// While it is open, there is always one more task. Only the worker that runs `body` can hold a turn.
class EndlessTasks final : public runtime::TaskSource {
 public:
  std::function<void(int worker)> body;
  std::atomic<bool> is_open{false};
  std::atomic<int> turn_holder{runtime::kNobody};

 private:
  [[nodiscard]] bool has_task() const override { return is_open.load(); }
  bool run_some(int worker) override {
    if (!is_open.load()) return false;
    body(worker);
    return true;
  }
  [[nodiscard]] bool holds_turn(int worker) const override { return turn_holder.load() == worker; }
  void await_job(int /*worker*/, const runtime::Job& /*job*/) override {
    throw Error(ErrorKind::other, "no task here waits for a turn");
  }
  void finish() override {}
};

TEST(BackgroundBesideTasks, ShortTasksDoNotKeepWorkersFromTheTilesOfABusyTeam) {
  const topology::Topology machine("l3:2 core:2 pu:1");
  EndlessTasks tasks;
  std::latch team_is_busy(2);
  std::latch job_is_done(1);
  tasks.body = [&](int worker) {
    if (worker < 2) return std::this_thread::yield();
    team_is_busy.count_down();
    job_is_done.wait();
  };
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, tasks);
  tasks.is_open = true;
  CountingJob wakes_everyone(1, Phase{1});
  pool.post(wakes_everyone);
  team_is_busy.wait();

  CountingJob job(3, {4, 2}, true);
  pool.run(job);
  tasks.is_open = false;
  job_is_done.count_down();
  pool.wait(wakes_everyone);
  EXPECT_EQ(job.complete_phases, 3);
}

// The other worker is asleep by then, since it found the CPU taken. The task is for the first worker alone.
TEST(BackgroundBesideTasks, AWorkerThatLeavesForATaskHandsItsTilesToAnotherOnItsCpu) {
  const topology::Topology machine("core:1 pu:1");
  EndlessTasks tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {.threads = 2}), {}, tasks);
  std::atomic<int> first{runtime::kNobody};
  std::latch job_is_done(1);
  tasks.body = [&](int worker) {
    if (worker != first) return;
    tasks.is_open = false;
    job_is_done.wait();
  };
  std::latch all_are_woken(1);
  CountingJob job(1, {2, 4}, true);
  job.on_tile = [&](TileId tile) {
    if (int nobody = runtime::kNobody; !first.compare_exchange_strong(nobody, tile.thread)) return;
    all_are_woken.wait();
    while (!pool.idle_workers().asleep(1 - tile.thread)) std::this_thread::yield();
    tasks.is_open = true;
  };
  pool.post(job);
  all_are_woken.count_down();
  pool.wait(job);
  job_is_done.count_down();
  pool.shut_down();
  EXPECT_EQ(job.complete_phases, 1);
}

TEST(BackgroundBesideTasks, NeitherAFalseAlarmNorEndlessCallsKeepAWaitingWorkerFromItsNodesTiles) {
  const topology::Topology machine("pack:2 [numa] core:1 pu:1");
  EndlessTasks tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, tasks);
  CountingJob load(1, {2, 4, true}, true);
  std::atomic<bool> is_over{false};
  bool alarm = false;
  load.on_tile = [&](TileId tile) {
    if (tile.thread == 1) alarm = true;
  };
  std::latch is_waiting(1);
  tasks.body = [&](int worker) {
    if (worker == 0) return std::this_thread::yield();
    tasks.is_open = false;
    is_waiting.count_down();
    const auto holds = [&] { return is_over.load() || std::exchange(alarm, false); };
    while (!is_over.load()) pool.worker(worker).serve(runtime::Errand::await_task, holds);
  };
  tasks.is_open = true;
  CountingJob endless(std::numeric_limits<int>::max(), Phase{2});
  pool.post(endless);
  is_waiting.wait();

  pool.run(load);
  is_over = true;
  pool.place().helpers.notify_all();
  pool.cancel(endless);
  pool.wait(endless);
  EXPECT_EQ(load.complete_phases, 1);
}

TEST(BackgroundBesideTasks, TheJobOfATaskThatHoldsTheTurnOvertakesIt) {
  const topology::Topology machine("core:2 pu:1");
  EndlessTasks tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, tasks);

  // Each of its two tiles waits for the other, so it ends only if the worker in the background comes to help.
  CountingJob urgent(1, Phase{2});
  std::latch both_work(2);
  urgent.on_tile = [&](TileId) { both_work.arrive_and_wait(); };
  std::latch is_under_way(1);
  std::atomic<bool> task_is_done{false};
  CountingJob background(1, Phase{1}, true);
  background.on_tile = [&](TileId tile) {
    for (is_under_way.count_down(); !task_is_done.load(); std::this_thread::yield())
      background.between_steps(tile.thread);
  };
  tasks.body = [&](int worker) {
    tasks.is_open = false;
    tasks.turn_holder = worker;
    EXPECT_NE(pool.place().foreground.take_due_reservation(runtime::JobQueue::kUnbounded), nullptr);
    pool.run(urgent);
    EXPECT_FALSE(pool.place().foreground.is_running_job());
    pool.place().foreground.end_turn();
    task_is_done = true;
  };

  pool.post(background);
  is_under_way.wait();
  runtime::Reservation turn;
  pool.reserve_turn(turn);
  tasks.is_open = true;
  pool.place().idle.wake_one(runtime::kNobody);
  pool.wait(background);
  EXPECT_EQ(urgent.complete_phases, 1);
}

// The only worker cannot look, as if this thread had taken its core.
TEST(Doorbell, AThreadThatStepsAsideAnswersIt) {
  const topology::Topology machine("core:1 pu:1");
  EndlessTasks tasks;
  Bell bell;
  std::latch is_busy(1);
  std::latch may_end(1);
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, tasks);
  tasks.body = [&](int /*worker*/) {
    tasks.is_open = false;
    is_busy.count_down();
    may_end.wait();
  };
  tasks.is_open = true;
  pool.place().idle.wake_one(runtime::kNobody);
  is_busy.wait();
  pool.expect(bell, 1);
  bell.is_ringing = true;
  pool.step_aside();
  EXPECT_FALSE(bell.is_ringing);
  may_end.count_down();
}

TEST(WorkerStates, NoKindOfWorkStarvesAnother) {
  const topology::Topology machine("core:1 pu:1");
  EndlessTasks tasks;
  Bell bell;
  std::atomic<int> tasks_run{0};
  std::atomic<int> foreground_tiles{0};
  std::atomic<int> background_tiles{0};
  CountingJob call(std::numeric_limits<int>::max(), Phase{1});
  CountingJob load(std::numeric_limits<int>::max(), Phase{1}, true);
  tasks.body = [&](int /*worker*/) { ++tasks_run; };
  call.on_tile = [&](TileId) { ++foreground_tiles; };
  load.on_tile = [&](TileId) { ++background_tiles; };
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, tasks);
  tasks.is_open = true;
  pool.post(call);
  pool.post(load);
  for (int round = 0; round < 3; ++round) {
    pool.expect(bell, 1);
    bell.ring_until_answered();
    for (std::atomic<int>* count : {&tasks_run, &foreground_tiles, &background_tiles}) {
      for (*count = 0; *count == 0;) std::this_thread::yield();
    }
  }
  EXPECT_FALSE(call.done() || load.done());
  tasks.is_open = false;
  pool.cancel_all();
}

// The workers are not pinned, so the caller replaces the only one.
TEST(WorkerStates, OneThatStandsByInABackgroundTileDoesNotPreemptTheCaller) {
  const topology::Topology machine("core:1 pu:1");
  NoTasks no_tasks;
  std::atomic<pid_t> worker{0};
  std::atomic<int> policy_in_tile{-1};
  CountingJob load(1, Phase{1}, true);
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, no_tasks);
  load.on_tile = [&](TileId tile) {
    for (worker = gettid();; load.between_steps(tile.thread)) policy_in_tile = sched_getscheduler(0);
  };
  pool.post(load);
  while (worker == 0) std::this_thread::yield();

  for (bool has_seen_it = false; !has_seen_it;) {
    CountingJob call(1, Phase{1});
    call.on_tile = [&](TileId) {
      has_seen_it = !pool.is_own_thread();
      while (has_seen_it && sched_getscheduler(worker) != SCHED_BATCH) std::this_thread::yield();
    };
    pool.run(call);
  }
  for (policy_in_tile = -1; policy_in_tile == -1;) std::this_thread::yield();
  EXPECT_EQ(policy_in_tile, sched_getscheduler(0));
  pool.cancel(load);
  pool.wait(load);
}

}  // namespace
}  // namespace hostmoe::test
