// Times, on this machine's cores, the cuts that larger machines would get. That shows what a cut costs in shorter
// pieces and shared sums, and nothing of how those machines scale.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <thread>

#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {
namespace {

// Runs a job's tiles, in their order, on fewer workers than they were cut for.
class Folded final : public runtime::Job {
 public:
  Folded(runtime::Job& job, int workers) : job_(job), workers_(workers) {}

  bool next_phase(runtime::Phase& phase) override {
    if (!job_.next_phase(phase)) return false;
    tiles_ = phase.tiles();
    phase = {workers_, std::min(divide_up(tiles_, workers_), runtime::kLongestRun)};
    folded_tiles_ = phase.tiles();
    return true;
  }

  void run_tile(runtime::TileId id) override {
    const auto start = [&](int folded) { return topology::share_start(folded, folded_tiles_, tiles_); };
    for (int tile = start(id.index); tile < start(id.index + 1); ++tile) {
      const bool goes_on = tile + 1 < start(id.index + 1);
      job_.run_tile({tile, id.thread, goes_on ? tile + 1 : id.next ? std::optional(start(*id.next)) : std::nullopt});
    }
  }

 private:
  runtime::Job& job_;
  int workers_;
  int tiles_ = 0;
  int folded_tiles_ = 0;
};

struct Contestant {
  Contestant(int workers, const Experts& experts) : engine({.threads = workers}), layer(engine, experts, {}) {}

  moe::Engine engine;
  moe::LoadedLayer layer;
};

double time_call(Contestant& cut, runtime::WorkerPool& pool, fixtures::Workload& work) {
  moe::ForwardJob job(cut.engine.workspace(), cut.layer.computation(), work.batch());
  Folded folded(job, pool.worker_count());
  runtime::Job& chosen = &pool == &cut.engine.pool() ? static_cast<runtime::Job&>(job) : folded;
  std::this_thread::sleep_for(runtime::SpinBudget::kMost);  // The previous pool's workers must have gone to sleep.
  const double seconds = seconds_for([&] { pool.run(chosen); });
  chosen.rethrow();
  return seconds;
}

void time_shape(fixtures::Shape shape, Format format) {
  constexpr std::array kWorkers = {2, 16, 64, 192};
  constexpr int kFewestRounds = 3;
  constexpr double kSeconds = 3;
  fixtures::Random random(1);
  const bool whole_blocks = shape.intermediate % kernels::format_info(format).row_multiple == 0;
  const Experts experts =
      fixtures::random_experts(shape, {format, format, whole_blocks ? format : Format::q8_0}, random);
  std::deque<Contestant> cuts;
  for (const int workers : kWorkers) cuts.emplace_back(workers, experts);
  runtime::WorkerPool& two = cuts.front().engine.pool();

  for (const int tokens : {32, 256, 1024}) {
    fixtures::Workload work(shape, tokens, random);
    for (Contestant& cut : cuts) time_call(cut, two, work);  // This touches the workspaces' pages.
    std::array<std::vector<double>, 2 * (kWorkers.size() - 1)> ratios;
    const Clock::time_point begin = Clock::now();
    for (int round = 0; round < kFewestRounds || seconds_since(begin) < kSeconds; ++round) {
      work.reroute(random);
      for (std::size_t index = 1; index < cuts.size(); ++index) {
        const double folded = time_call(cuts[index], two, work);
        const double usual = time_call(cuts.front(), two, work);
        ratios[index - 1].push_back(folded / usual);
        ratios[cuts.size() + index - 2].push_back(time_call(cuts[index], cuts[index].engine.pool(), work) / usual);
      }
    }
    fmt::print("{:<18} {:<6} {:>6}",
               fmt::format("{}/{}/{}/{}", shape.hidden, shape.intermediate, shape.experts, shape.top_k),
               format_name(format), tokens);
    for (const std::vector<double>& each : ratios) fmt::print(" {:>5.2f}", median(each));
    fmt::print("\n");
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace hostmoe::bench

int main() {
  using namespace hostmoe;
  fmt::print(
      "The time of the cuts for 16, 64 and 192 workers over that of the cut for 2: first on 2 threads, then on as\n"
      "many threads as they were cut for\n\n");
  for (const fixtures::Shape shape :
       {fixtures::Shape{2048, 768, 128, 8}, {2048, 512, 256, 8}, {2816, 704, 128, 8}, {2304, 1312, 41, 5}}) {
    for (const Format format : {Format::q4_k, Format::bf16}) bench::time_shape(shape, format);
  }
}
