// The queue and its workers, with jobs that know nothing of MoE.
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <latch>
#include <map>
#include <numeric>
#include <thread>

#include "cpu_backend/runtime/worker_pool.hpp"
#include "tests/support/common.hpp"
#include "tests/support/no_tasks.hpp"
#include "tests/support/runtime_jobs.hpp"

namespace hostmoe::test {
namespace {

struct Machine {
  const char* description;
  int threads;
};

class JobTest : public testing::TestWithParam<Machine> {
 protected:
  topology::Topology machine{GetParam().description};
  topology::Placement placement = topology::place_workers(machine.cores(), {.threads = GetParam().threads});
  NoTasks no_tasks;
  runtime::WorkerPool pool{machine, placement, {}, no_tasks};
};

TEST_P(JobTest, EveryTileRunsOnceUnderManySubmitters) {
  const auto submitter = [this](int seed) {
    Random random(seed);
    for (int round = 0; round < 400; ++round) {
      const int phases = static_cast<int>(random() % 4);
      const int runs = static_cast<int>(random() % (pool.worker_count() + 1));
      CountingJob job(phases, {runs, 1 + static_cast<int>(random() % (round % 8 == 0 ? 11 : 2)), random() % 4 == 0});
      if (random() % 2 == 0) {
        pool.run(job);
      } else {
        pool.submit(job);
        if (random() % 2 == 0) std::this_thread::yield();
        pool.wait(job);
      }
      ASSERT_EQ(job.complete_phases, phases);
      // Gaps on both sides of the spin budget.
      if (random() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    }
  };
  submitter(0);
  std::vector<std::jthread> threads;
  for (int seed = 1; seed <= 4; ++seed) threads.emplace_back(submitter, seed);
}

TEST_P(JobTest, JobsRunInOrderAndShutdownFinishesThem) {
  std::vector<int> order;
  std::deque<CountingJob> jobs;
  for (int i = 0; i < 100; ++i) {
    jobs.emplace_back(1, Phase{1}).on_tile = [&order, i](TileId) { order.push_back(i); };
    pool.submit(jobs.back());
  }
  pool.shut_down();
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
  EXPECT_TRUE(fails_with([&] { pool.run(jobs.front()); }, {"shut down"}));
}

// The blocking call replaces a worker. With one thread, nothing runs unless that worker is recalled.
TEST_P(JobTest, AJobThatNobodyWaitsForStillRuns) {
  for (int round = 0; round < 200; ++round) {
    CountingJob blocking(1, {1, 2});
    CountingJob unattended(2, {pool.worker_count(), 3, true});
    pool.run(blocking);
    pool.submit(unattended);
    while (!unattended.done()) std::this_thread::yield();
    ASSERT_EQ(unattended.complete_phases, 2);
  }
}

TEST_P(JobTest, AnExceptionFailsItsJobAlone) {
  CountingJob failing(3, {pool.worker_count(), 8});
  failing.on_tile = [](TileId) { throw Error(ErrorKind::other, "bad tile"); };
  CountingJob next(2, {pool.worker_count(), 8});
  pool.submit(failing);
  pool.run(next);
  EXPECT_TRUE(fails_with([&] { failing.rethrow(); }, {"bad tile"}));
  EXPECT_EQ(failing.complete_phases, 0);
  EXPECT_EQ(next.complete_phases, 2);
}

TEST_P(JobTest, ACallerBeginsNoTileThatCouldOutlastItsDeadline) {
  std::atomic<int> by_caller{0};
  CountingJob job(std::numeric_limits<int>::max(), {pool.worker_count(), 8});
  job.on_tile = [&](TileId) { by_caller += pool.is_own_thread() ? 0 : 1; };
  pool.submit(job);
  for (int wait = 0; wait < 20; ++wait) pool.wait(job, runtime::Clock::now() + std::chrono::milliseconds(1));
  EXPECT_EQ(by_caller, 0);
  pool.cancel(job);
  pool.wait(job);
}

// The first of the waiting jobs lies on a page that cannot be read meanwhile.
TEST_P(JobTest, CancellingAJobTouchesOnlyItsNeighbours) {
  std::latch may_end(1);
  CountingJob running(1, Phase{1});
  running.on_tile = [&](TileId) { may_end.wait(); };
  pool.post(running);
  void* page = mmap(nullptr, sizeof(CountingJob), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* first = new (page) CountingJob(1, Phase{1});
  pool.post(*first);
  std::deque<CountingJob> jobs;
  for (int i = 0; i < 8; ++i) pool.post(jobs.emplace_back(1, Phase{1}));

  mprotect(page, sizeof(CountingJob), PROT_NONE);
  for (const int i : {7, 6, 2, 3, 1, 3}) pool.cancel(jobs[i]);
  mprotect(page, sizeof(CountingJob), PROT_READ | PROT_WRITE);
  pool.post(jobs.emplace_back(1, Phase{1}));
  may_end.count_down();
  pool.wait_for_jobs();
  for (int i = 0; const int ran : {1, 0, 0, 0, 1, 1, 0, 0, 1}) EXPECT_EQ(jobs[i++].complete_phases, ran);
  std::destroy_at(first);
  munmap(page, sizeof(CountingJob));
}

TEST_P(JobTest, WorkersThatShareACpuRunOneBackgroundTileAtATime) {
  std::map<int, std::atomic<int>> running_on;
  for (const topology::Seat& seat : placement.seats) running_on[seat.cpu] = 0;
  std::atomic<int> crowded{0};
  CountingJob job(20, {pool.worker_count(), 2, true}, true);
  job.on_tile = [&](TileId tile) {
    std::atomic<int>& running = running_on.at(placement.seats[tile.thread].cpu);
    if (++running > 1) ++crowded;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    --running;
  };
  pool.run(job);
  EXPECT_EQ(job.complete_phases, 20);
  EXPECT_EQ(crowded, 0);
}

TEST_P(JobTest, AThreadThatStepsAsideGoesOnAsItWas) {
  CountingJob endless(std::numeric_limits<int>::max(), Phase{1});
  pool.post(endless);
  const int policy = sched_getscheduler(0);
  pool.step_aside();
  EXPECT_EQ(sched_getscheduler(0), policy);
  EXPECT_FALSE(endless.done());
  pool.cancel(endless);
  pool.wait(endless);
}

// The first worker gets no further than its first tile until the other has done all that it may and gone to sleep.
TEST(Tiles, LocalOnesStayInTheirPartitionAndOthersDoNot) {
  const topology::Topology machine("pack:2 [numa] core:1 pu:1");
  NoTasks no_tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, no_tasks);
  constexpr int kTiles = 16;
  for (const bool local_only : {true, false}) {
    std::atomic<int> by_second{0};
    std::atomic<int> strays{0};
    CountingJob job(1, {2, kTiles, local_only});
    job.on_tile = [&](TileId tile) {
      if (tile.thread != tile.index / kTiles) ++strays;
      if (tile.thread == 1) ++by_second;
      if (tile.thread != 0 || tile.index != 0) return;
      while (by_second < (local_only ? kTiles : kTiles + 1)) std::this_thread::yield();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    };
    pool.submit(job);  // A caller that waited would take a worker's place.
    while (!job.done()) std::this_thread::yield();
    EXPECT_EQ(job.complete_phases, 1);
    EXPECT_EQ(strays > 0, !local_only);
  }
}

// As a slow core would, one thread gets no further than its first tile until the others have done the rest.
TEST(Tiles, ASlowThreadTakesFewer) {
  const topology::Topology machine("pack:2 [numa] core:1 pu:1");
  NoTasks no_tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, no_tasks);
  const int tiles = 2 * 50;
  std::atomic<int> begun{0};
  CountingJob job(1, {2, 50});
  job.on_tile = [&](TileId) {
    if (begun++ > 0) return;
    while (begun < tiles) std::this_thread::yield();
  };
  pool.run(job);
  EXPECT_EQ(job.complete_phases, 1);
}

// The only worker of one team is held inside a tile, so its other tiles can finish only if another team looks for them.
TEST(Tiles, AThreadThatMaySpinStillSearchesTheOtherTeams) {
  const topology::Topology machine("l3:2 core:1 pu:1");
  NoTasks no_tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}),
                           {.spin_budget = std::chrono::seconds(1)}, no_tasks);
  std::atomic<int> begun{0};
  CountingJob job(1, {2, 4});
  job.on_tile = [&](TileId tile) {
    for (++begun; tile.index == 4 && begun < 8;) std::this_thread::yield();
  };
  pool.run(job);
  EXPECT_EQ(job.complete_phases, 1);
}

// Each tile waits for all the others, so the job ends only if every worker takes one.
TEST(Tiles, ASubmittedJobGetsTheWorkerThatLeftItsCoreToAGpusThread) {
  const topology::Topology machine("core:3 pu:1");
  NoTasks no_tasks;
  runtime::WorkerPool pool(machine, topology::place_workers(machine.cores(), {}), {}, no_tasks);
  pool.leave_core_to_this_thread();
  std::latch all_work(3);
  CountingJob job(1, Phase{3});
  job.on_tile = [&](TileId) { all_work.arrive_and_wait(); };
  pool.submit(job);  // A caller that waited would take that worker's place.
  while (!job.done()) std::this_thread::yield();
  EXPECT_EQ(job.complete_phases, 1);
}

std::vector<topology::Seat> seats_in(const char* description, int threads = 0) {
  return topology::place_workers(topology::Topology(description).cores(), {.threads = threads}).seats;
}

// With nobody else at work: its own run forwards, and then the others' from their far ends, its partition's first.
TEST(Tiles, AWorkerKnowsItsNextTile) {
  runtime::TileShares shares(seats_in("pack:2 [numa] core:20 pu:1"));
  CountingJob job(0, {});
  constexpr int kWorker = 9;
  for (int phase = 0; phase < 2; ++phase) {
    shares.deal({40, 3}, job);
    std::vector<TileId> taken;
    for (int visit = 0; visit < shares.teams(); ++visit) {
      const int team = shares.team_to_visit(kWorker, visit);
      int finished = 0;
      for (TileId tile; shares.claim(shares.current(), team, kWorker, tile); ++finished) taken.push_back(tile);
      EXPECT_EQ(shares.report(shares.current(), team, finished), visit == shares.teams() - 1);
    }
    ASSERT_EQ(taken.size(), 120);
    for (int i = 0; const int index : {27, 28, 29, 32, 31, 30}) EXPECT_EQ(taken[i++].index, index);
    for (int i = 0; i < 60; ++i) {
      EXPECT_LT(taken[i].index, 60);
      EXPECT_EQ(taken[i].next, i % 3 == 2 ? std::nullopt : std::optional(taken[i + 1].index));
    }
  }
}

TEST(Tiles, AnOldDealGivesNoTile) {
  runtime::TileShares shares(seats_in("core:2 pu:1"));
  CountingJob job(0, {});
  shares.deal({1}, job);
  const runtime::Deal old = shares.current();
  TileId tile;
  ASSERT_TRUE(shares.claim(old, 0, 0, tile));
  ASSERT_TRUE(shares.report(old, 0, 1));
  shares.deal({1}, job);
  ASSERT_TRUE(shares.claim(shares.current(), 0, 0, tile));
  EXPECT_FALSE(shares.claim(old, 0, 1, tile));
}

TEST(Tiles, TeamsFollowTheCachesAndFewRunsSpreadOverThem) {
  for (const auto& [description, threads, teams] : {std::tuple("pack:2 [numa] l3:4 core:6 pu:1", 48, 8),
                                                    {"pack:2 [numa] l3:4 core:6 pu:1", 16, 8},
                                                    {"l3:2 core:12 pu:1", 24, 4},
                                                    {"l3:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)", 8, 2}}) {
    const std::vector<topology::Seat> seats = seats_in(description, threads);
    runtime::TileShares shares(seats);
    ASSERT_EQ(shares.teams(), teams) << description;
    std::map<int, int> cache_of_team;
    for (int worker = 0; worker < threads; ++worker) {
      const int cache = seats[worker].cache_domain;
      EXPECT_EQ(cache_of_team.emplace(shares.team_to_visit(worker, 0), cache).first->second, cache) << description;
    }
    CountingJob job(0, {});
    shares.deal({teams}, job);
    TileId tile;
    for (int team = 0; team < teams; ++team) EXPECT_TRUE(shares.claim(shares.current(), team, 0, tile)) << description;
  }
}

TEST_P(JobTest, TheWatcherAnswersASignalThatComesDuringItsNap) {
  Bell bell;
  pool.expect(bell, 1);
  const auto is_napping = [&] {
    const int watcher = pool.place().doorbell.watcher();
    return watcher != runtime::kNobody && pool.idle_workers().asleep(watcher);
  };
  while (!is_napping()) std::this_thread::yield();
  bell.ring_until_answered();
  while (pool.place().doorbell.watcher() != runtime::kNobody) std::this_thread::yield();
  const int looks = bell.looks;
  CountingJob job(1, Phase{1});
  pool.run(job);
  pool.shut_down();
  EXPECT_EQ(bell.looks, looks) << "no signal was expected";
}

INSTANTIATE_TEST_SUITE_P(, JobTest,
                         testing::Values(Machine{"", 0}, Machine{"", 1}, Machine{"", 37},
                                         Machine{"pack:3 [numa] core:2 pu:1", 0},
                                         Machine{"pack:2 [numa] l3:5 core:3 pu:1", 21}),
                         [](const auto& test) {
                           return (*test.param.description != 0 ? "nodes_" : "threads_") +
                                  std::to_string(test.param.threads);
                         });

}  // namespace
}  // namespace hostmoe::test
