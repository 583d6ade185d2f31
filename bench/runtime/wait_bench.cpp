#include "bench/runtime/wait_bench.hpp"

#include <functional>
#include <future>
#include <thread>

#include "bench/runtime/rival_pools.hpp"
#include "bench/runtime/threads.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "fixtures/synthetic.hpp"

namespace hostmoe::bench {
namespace {

using Seconds = std::chrono::duration<double>;

// One tile for each thread. None ends until all have begun, so the caller cannot take the others' share.
class RollCall final : public runtime::Job {
 public:
  explicit RollCall(int threads) : arrivals_(threads) {}

  bool next_phase(runtime::Phase& phase) override {
    if (present_.exchange(0) > 0) return false;
    phase.runs = static_cast<int>(arrivals_.size());
    return true;
  }

  void run_tile(runtime::TileId tile) override {
    constexpr unsigned kChecksPerYield = 1024;  // the others may need this CPU
    arrivals_[tile.index].time = Clock::now();
    present_.fetch_add(1);
    for (unsigned checks = 1; present_.load() < arrivals_.size(); ++checks) {
      checks % kChecksPerYield == 0 ? std::this_thread::yield() : runtime::relax_cpu();
    }
  }

  [[nodiscard]] Clock::time_point last_arrival() const { return std::ranges::max(arrivals_, {}, &Arrival::time).time; }

 private:
  struct alignas(runtime::kContendedAlignment) Arrival {
    Clock::time_point time;
  };
  std::vector<Arrival> arrivals_;
  alignas(runtime::kContendedAlignment) std::atomic<std::size_t> present_{0};
};

// Adds up the time that threads other than its creator spend in a job's tiles.
class Metered final : public runtime::Job {
 public:
  explicit Metered(runtime::Job& job) : job_(job) {}

  bool next_phase(runtime::Phase& phase) override { return job_.next_phase(phase); }

  void run_tile(runtime::TileId tile) override {
    const Clock::time_point start = Clock::now();
    job_.run_tile(tile);
    if (std::this_thread::get_id() != creator_) seconds.fetch_add(seconds_since(start));
  }

  std::atomic<double> seconds{0};

 private:
  runtime::Job& job_;
  std::thread::id creator_ = std::this_thread::get_id();
};

struct Contestant {
  std::string_view name;
  std::function<Pool(Seating)> make_pool;
  std::array<std::vector<double>, kGapSeconds.size()> starts{};
  std::array<std::vector<double>, kGapSeconds.size()> returns{};
  std::vector<double> layers{};
  double idle_cores = 0;
  double sparse_cores = 0;
};

class Contest {
 public:
  Contest(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options)
      : engine_(backend),
        layer_(engine_, experts, options),
        workload_({experts.hidden_size, experts.intermediate_size, experts.count, top_k}, 1, random_) {}

  void run_on_own_pool(runtime::Job& job) {
    engine_.pool().run(job);
    job.rethrow();
  }

  [[nodiscard]] int threads() const { return static_cast<int>(engine_.placement().seats.size()); }

  // A pool lives for one turn, with a caller of its own, so that nobody spins during another's.
  template <class Measure>
  void take_turn(const Contestant& contestant, Measure measure) {
    let_others_fall_asleep();
    std::async(std::launch::async, [&] {
      const Seating seating{engine_.topology(), engine_.placement()};
      const Pool pool = contestant.make_pool(seating);
      seating.take_seat(0);
      if (pool) measure(pool);
    }).get();
  }

  void time_dispatch(const Pool& pool, Contestant& contestant, std::size_t gap, double seconds) {
    RollCall job(threads());
    pool(job);
    const Clock::time_point begin = Clock::now();
    do {
      pass_gap(kGapSeconds[gap]);
      const Clock::time_point start = Clock::now();
      pool(job);
      contestant.returns[gap].push_back(seconds_since(start));
      contestant.starts[gap].push_back(Seconds(job.last_arrival() - start).count());
    } while (seconds_since(begin) < seconds);
  }

  void time_layers(const Pool& pool, Contestant& contestant) {
    constexpr int kWarmUpCalls = 3;
    constexpr int kCalls = 10;  // short turns, since a shared machine's speed drifts
    for (int call = -kWarmUpCalls; call < kCalls; ++call) {
      workload_.reroute(random_);
      pass_gap(kGapSeconds[1]);
      const Clock::time_point start = Clock::now();
      moe::ForwardJob job(engine_.workspace(), layer_.computation(), workload_.batch());
      pool(job);
      if (call >= 0) contestant.layers.push_back(seconds_since(start));
    }
  }

  void measure_cpu(const Pool& pool, Contestant& contestant, double seconds) {
    constexpr Seconds kSparsePeriod(0.1);
    constexpr Seconds kLongestSpin(0.25);  // LLVM's OpenMP spins for 0.2 s
    RollCall warm_up(threads());
    pool(warm_up);
    std::this_thread::sleep_for(kLongestSpin);
    contestant.idle_cores = cores_used(seconds, [&] {
      std::this_thread::sleep_for(Seconds(seconds));
      return 0.0;
    });
    contestant.sparse_cores = cores_used(seconds, [&] {
      const auto next_call = Clock::now() + kSparsePeriod;
      workload_.reroute(random_);
      moe::ForwardJob job(engine_.workspace(), layer_.computation(), workload_.batch());
      Metered metered(job);
      pool(metered);
      std::this_thread::sleep_until(next_call);
      return metered.seconds.load();
    });
  }

 private:
  // A runtime stays busy between layers. The jitter keeps calls from falling in step with a poller's sleeps.
  void pass_gap(double seconds) {
    constexpr double kLongestBusyGap = 1e-3;
    const Seconds gap(seconds * std::uniform_real_distribution(0.99, 1.01)(random_));
    if (seconds > kLongestBusyGap) return std::this_thread::sleep_for(gap);
    for (const auto end = Clock::now() + gap; Clock::now() < end;) runtime::relax_cpu();
  }

  // `step` returns the CPU time of useful work, which is left out.
  template <class Step>
  double cores_used(double seconds, Step step) const {
    const Clock::time_point begin = Clock::now();
    double left_out = cpu_seconds_of_others();
    do {
      left_out += step();
    } while (seconds_since(begin) < seconds);
    return std::max(cpu_seconds_of_others() - left_out, 0.0) / seconds_since(begin) / std::max(threads() - 1, 1);
  }

  fixtures::Random random_{1};
  moe::Engine engine_;
  moe::LoadedLayer layer_;
  fixtures::Workload workload_;
};

WaitTiming summarize(const Contestant& contestant, int threads) {
  WaitTiming timing{.policy = contestant.name,
                    .threads = threads,
                    .layer_seconds = median(contestant.layers),
                    .idle_cores = contestant.idle_cores,
                    .sparse_cores = contestant.sparse_cores};
  for (std::size_t gap = 0; gap < kGapSeconds.size(); ++gap) {
    const std::vector<double>& starts = contestant.starts[gap];
    timing.after_gap[gap] = {static_cast<int>(starts.size()), median(starts), percentile(starts, 99),
                             median(contestant.returns[gap])};
  }
  return timing;
}

}  // namespace

std::vector<WaitTiming> time_waits(const BackendOptions& backend, const Experts& experts, int top_k,
                                   const LayerOptions& options, double seconds) {
  Contest contest(backend, experts, top_k, options);
  constexpr std::chrono::milliseconds kLongSpin{50};
  std::array contestants = {
      Contestant{"spin_then_poll", [&](Seating seating) { return thread_pool(seating, kLongSpin, AfterSpin::poll); }},
      Contestant{"condition_variable", [](Seating seating) { return thread_pool(seating, {}, AfterSpin::block); }},
      Contestant{"spin_then_block", [&](Seating seating) { return thread_pool(seating, kLongSpin, AfterSpin::block); }},
      Contestant{"openmp", openmp_pool},
      Contestant{"hostmoe", [&](Seating /*seating*/) { return std::bind_front(&Contest::run_on_own_pool, &contest); }},
  };
  const auto take_turns = [&](double total_seconds, auto measure) {
    const Clock::time_point begin = Clock::now();
    do {
      for (Contestant& each : contestants) contest.take_turn(each, [&](const Pool& pool) { measure(pool, each); });
    } while (seconds_since(begin) < total_seconds * contestants.size());
  };

  // Short gaps yield their samples quickly.
  constexpr std::array<double, kGapSeconds.size()> kShareOfSeconds = {0.02, 0.1, 0.4, 1};
  constexpr int kTurns = 5;
  for (std::size_t gap = 0; gap < kGapSeconds.size(); ++gap) {
    const double share = seconds * kShareOfSeconds[gap];
    take_turns(share,
               [&](const Pool& pool, Contestant& each) { contest.time_dispatch(pool, each, gap, share / kTurns); });
  }
  take_turns(seconds, [&](const Pool& pool, Contestant& each) { contest.time_layers(pool, each); });
  take_turns(0, [&](const Pool& pool, Contestant& each) { contest.measure_cpu(pool, each, seconds / 2); });

  std::vector<WaitTiming> timings;
  for (const Contestant& each : contestants) {
    if (!each.layers.empty()) timings.push_back(summarize(each, contest.threads()));
  }
  return timings;
}

}  // namespace hostmoe::bench
