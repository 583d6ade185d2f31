// The program's own threads, computing in the workers' place.
#include <latch>
#include <set>

#include "tests/support/no_tasks.hpp"
#include "tests/support/runtime_jobs.hpp"
#include "tests/support/system.hpp"

namespace hostmoe::test {
namespace {

void as_crew(auto& crew, int size, const std::function<void()>& calls) {
  std::vector<std::jthread> members;
  for (int member = 1; member < size; ++member) members.emplace_back([&] { crew.join(); });
  crew.lead(calls);
}

class CrewTest : public testing::TestWithParam<int> {
 protected:
  topology::Topology machine{""};
  topology::Placement placement = topology::place_workers(machine.cores(), {.threads = GetParam()});
  NoTasks no_tasks;
  runtime::WorkerPool pool{machine, placement, {}, no_tasks};
};

// Plain integers stand for the threads' scratch memory, so that ThreadSanitizer sees it if two share one.
TEST_P(CrewTest, CrewsAndOrdinaryCallersRunOnlyTheirOwnTilesAndNeverShareScratch) {
  std::vector<int> scratch(pool.max_threads());
  const auto caller = [&](int crew_size) {
    Random random(crew_size);
    for (int round = 0; round < 100; ++round) {
      CountingJob job(3, {1 + static_cast<int>(random() % pool.worker_count()), 1 + static_cast<int>(random() % 5)});
      job.on_tile = [&](TileId tile) {
        EXPECT_EQ(++scratch.at(tile.thread), 1);
        EXPECT_TRUE(crew_size > 0 ? !pool.is_own_thread() : pool.is_own_thread() || tile.thread == pool.worker_count());
        if (tile.index == 1) std::this_thread::yield();
        --scratch[tile.thread];
      };
      runtime::Crew crew = pool.make_crew(crew_size);
      crew_size > 0 ? as_crew(crew, crew_size, [&] { pool.run(job); }) : pool.run(job);
      ASSERT_EQ(job.complete_phases, 3);
    }
  };
  std::vector<std::jthread> callers;
  for (const int crew_size : {0, 1, 2, 5}) callers.emplace_back(caller, crew_size);
}

TEST_P(CrewTest, EachMemberComputesIfThereIsASeatForIt) {
  const int size = pool.worker_count();
  std::latch all_inside(size);
  CountingJob job(1, {size});
  job.on_tile = [&](TileId) { all_inside.arrive_and_wait(); };
  runtime::Crew crew = pool.make_crew(size);
  as_crew(crew, size, [&] { pool.run(job); });
  EXPECT_EQ(job.complete_phases, 1);
}

TEST_P(CrewTest, NobodyWaitsForAMemberWhoComesTooLate) {
  CountingJob job(2, {pool.worker_count(), 3});
  runtime::Crew crew = pool.make_crew(99);
  crew.lead([&] { pool.run(job); });
  crew.join();
  EXPECT_EQ(job.complete_phases, 2);
}

INSTANTIATE_TEST_SUITE_P(, CrewTest, testing::Values(1, 2, 19));

class PublicCrew : public testing::Test {
 protected:
  static constexpr Shape kShape{256, 128, 8, 2};
  Random random{7};
  Experts experts = random_experts(kShape, Format::q4_0, random);
  Workload work{kShape, 40, random};
};

TEST_F(PublicCrew, GivesTheWorkersBitsAndLeavesThemAsleep) {
  Backend backend;
  const Layer layer = backend.load(experts, {.kernels = Kernels::builtin});
  layer.forward(work.batch());
  const std::vector<float> expected = work.output;
  expect_workers_to_fall_silent();
  const std::vector<std::string> before = worker_activity();
  for (const int size : {1, 2, 9}) {
    std::ranges::fill(work.output, 0.0F);
    Crew crew(backend, size);
    as_crew(crew, size, [&] { layer.forward(work.batch()); });
    EXPECT_TRUE(same_bits(work.output, expected)) << size;
  }
  EXPECT_EQ(worker_activity(), before);
}

TEST_F(PublicCrew, LeavesLoadsAndSubmittedCallsToTheWorkers) {
  Backend backend;
  Crew crew(backend, 2);
  as_crew(crew, 2, [&] {
    const Layer layer = backend.load(experts, {.precise = true});
    layer.submit(work.batch()).wait();
  });
  EXPECT_LE(work.error(experts), kPreciseLimit);
}

TEST_F(PublicCrew, AnExceptionDismissesTheMembers) {
  Backend backend;
  const Layer layer = backend.load(experts);
  work.expert_ids[5] = 99;
  Crew crew(backend, 3);
  EXPECT_TRUE(fails_with([&] { as_crew(crew, 3, [&] { layer.forward(work.batch()); }); }, {"is 99"}));
  EXPECT_TRUE(fails_with([&] { Crew(backend, 0); }, {"1 thread or more"}));
}

}  // namespace
}  // namespace hostmoe::test
