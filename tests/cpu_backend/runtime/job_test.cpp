// The queue and its workers, with jobs that know nothing of MoE.
#include <deque>
#include <functional>
#include <numeric>
#include <thread>

#include "cpu_backend/runtime/worker_pool.hpp"
#include "tests/support/common.hpp"
#include "tests/support/no_tasks.hpp"

namespace hostmoe::test {
namespace {

using runtime::Phase;
using runtime::TileId;

struct Machine {
  const char* description;
  int threads;
};

// Counts with plain integers, so that ThreadSanitizer also checks the ordering between phases and jobs.
class CountingJob final : public runtime::Job {
 public:
  CountingJob(int phases, int tiles, bool local_only = false)
      : phases_(phases), tiles_(tiles), local_only_(local_only) {}

  std::function<void(TileId)> on_tile;
  int complete_phases = 0;  // those in which every tile ran exactly once

 private:
  bool next_phase(Phase& phase) override {
    if (begun_ > 0 && std::ranges::all_of(runs_, [](int runs) { return runs == 1; })) ++complete_phases;
    runs_.assign(phase.tiles.size() * tiles_, 0);
    std::ranges::fill(phase.tiles, tiles_);
    phase.local_only = local_only_;
    return begun_++ < phases_;
  }

  void run_tile(TileId tile) override {
    ++runs_.at(tile.partition * tiles_ + tile.index);
    if (on_tile) on_tile(tile);
  }

  int phases_;
  int tiles_;
  bool local_only_;
  int begun_ = 0;
  std::vector<int> runs_;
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
      CountingJob job(phases, static_cast<int>(random() % 5 * (round % 8 == 0 ? 11 : 1)), random() % 4 == 0);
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
    jobs.emplace_back(1, 1).on_tile = [&order, i](TileId tile) {
      if (tile.partition == 0) order.push_back(i);
    };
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
    CountingJob blocking(1, 2);
    CountingJob unattended(2, 3, true);
    pool.run(blocking);
    pool.submit(unattended);
    while (!unattended.done()) std::this_thread::yield();
    ASSERT_EQ(unattended.complete_phases, 2);
  }
}

TEST_P(JobTest, AnExceptionFailsItsJobAlone) {
  CountingJob failing(3, 8);
  failing.on_tile = [](TileId) { throw Error("bad tile"); };
  CountingJob next(2, 8);
  pool.submit(failing);
  pool.run(next);
  EXPECT_TRUE(fails_with([&] { failing.rethrow(); }, {"bad tile"}));
  EXPECT_EQ(failing.complete_phases, 0);
  EXPECT_EQ(next.complete_phases, 2);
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
    CountingJob job(1, kTiles, local_only);
    job.on_tile = [&](TileId tile) {
      if (tile.thread != tile.partition) ++strays;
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
  CountingJob job(1, 50);
  job.on_tile = [&](TileId) {
    if (begun++ > 0) return;
    while (begun < tiles) std::this_thread::yield();
  };
  pool.run(job);
  EXPECT_EQ(job.complete_phases, 1);
}

// With nobody else at work: its own run forwards, and then the others' from their far ends, its partition's first.
TEST(Tiles, AWorkerKnowsItsNextTile) {
  const std::array<topology::Partition, 2> partitions = {{{0, 20}, {1, 3}}};
  runtime::TileShares shares(partitions);
  std::array counts = {60, 7};
  shares.deal({counts});
  EXPECT_FALSE(shares.report_dealt());
  constexpr int kWorker = 9;
  std::vector<TileId> taken;
  for (int visit = 0; visit < shares.teams(); ++visit) {
    const int team = shares.team_to_visit(kWorker, visit);
    int finished = 0;
    for (TileId tile; shares.claim(team, kWorker, tile); ++finished) taken.push_back(tile);
    EXPECT_EQ(shares.report(team, finished), visit == shares.teams() - 1);
  }
  ASSERT_EQ(taken.size(), 67);
  for (int i = 0; const int index : {27, 28, 29, 32, 31, 30}) EXPECT_EQ(taken[i++].index, index);
  for (int i = 0; i < 60; ++i) {
    EXPECT_EQ(taken[i].partition, 0);
    EXPECT_EQ(taken[i].next, i % 3 == 2 ? std::nullopt : std::optional(taken[i + 1].index));
  }
}

INSTANTIATE_TEST_SUITE_P(, JobTest,
                         testing::Values(Machine{"", 0}, Machine{"", 1}, Machine{"", 37},
                                         Machine{"pack:3 [numa] core:2 pu:1", 0},
                                         Machine{"pack:2 [numa] core:11 pu:1", 21}),
                         [](const auto& test) {
                           return (*test.param.description != 0 ? "nodes_" : "threads_") +
                                  std::to_string(test.param.threads);
                         });

}  // namespace
}  // namespace hostmoe::test
