#include "bench/layer/gap_bench.hpp"

#include <algorithm>
#include <array>
#include <deque>

#include "bench/layer/ceilings.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::bench {
namespace {

enum class Kind { plain, guessed, repeated, before_repeated };

struct PlannedCall {
  Kind kind;
  const moe::LoadedLayer* layer;
  std::vector<std::int32_t> expert_ids;
  std::vector<int> guesses;

  double seconds = 0;
  double start_seconds = 0;
};

// Makes some calls, each a gap after the end of the one before. As a doorbell, it answers when that time has come.
class CallSeries final : public runtime::Doorbell, public runtime::Job {
 public:
  void run(moe::Engine& engine, const GapScenario& scenario, const Batch& batch, std::span<PlannedCall> calls) {
    engine_ = &engine;
    batch_ = batch;
    gap_ = std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(scenario.gap_seconds));
    first_tiles_.resize(engine.pool().max_threads());
    left_ = calls;
    is_over_.store(false);
    begin_gap();
    if (scenario.caller == Caller::stream) {
      engine.pool().expect(*this, static_cast<int>(calls.size()));
      ended_.sleep([this] { return is_over_.load(); });
      engine.pool().wait(*this);
    }
    while (!is_over_.load()) {
      while (Clock::now() < due_.load()) runtime::relax_cpu();
      engine.pool().run(*this);
    }
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct alignas(runtime::kContendedAlignment) FirstTile {
    Clock::time_point time;
  };

  void begin_gap() {
    PlannedCall& call = left_.front();
    if (call.kind == Kind::guessed) call.seconds = seconds_for([&] { call.layer->expect(call.guesses); });
    due_.store(Clock::now() + gap_);
  }

  int answer() noexcept override {
    if (!done() || is_over_.load() || Clock::now() < due_.load()) return 0;
    engine_->pool().post(*this);
    return 1;
  }

  bool next_phase(runtime::Phase& phase) override {
    if (!forward_) {
      batch_.expert_ids = left_.front().expert_ids.data();
      forward_.emplace(engine_->workspace(), left_.front().layer->computation(), batch_);
    }
    return forward_->next_phase(phase);
  }

  void run_tile(runtime::TileId tile) override {
    if (first_tiles_[tile.thread].time < accepted_at()) first_tiles_[tile.thread].time = Clock::now();
    forward_->run_tile(tile);
  }

  void on_end(const std::exception_ptr& error) noexcept override {
    forward_->end(*this, error);
    forward_.reset();
    if (error) failure_ = error;
    PlannedCall& call = left_.front();
    call.seconds += seconds_since(due_.load());
    const Clock::time_point last_start = std::ranges::max(first_tiles_, {}, &FirstTile::time).time;
    call.start_seconds = std::chrono::duration<double>(last_start - due_.load()).count();
    left_ = left_.subspan(1);
    if (!left_.empty()) return begin_gap();
    is_over_.store(true);
    ended_.notify_all();
  }

  moe::Engine* engine_ = nullptr;
  Batch batch_;
  Clock::duration gap_{};
  std::vector<FirstTile> first_tiles_;
  std::span<PlannedCall> left_;
  std::optional<moe::ForwardJob> forward_;
  std::exception_ptr failure_;
  std::atomic<Clock::time_point> due_;
  std::atomic<bool> is_over_{true};
  runtime::WaitPoint ended_;
};

std::vector<int> guesses_for(const fixtures::Workload& workload, double quality, fixtures::Random& random) {
  std::vector<int> unused;
  std::vector<int> guesses;
  for (int expert = 0; expert < workload.shape.experts; ++expert)
    (std::ranges::count(workload.expert_ids, expert) > 0 ? guesses : unused).push_back(expert);
  std::shuffle(unused.begin(), unused.end(), random);
  for (int& expert : guesses) {
    if (unused.empty() || std::bernoulli_distribution(quality)(random)) continue;
    expert = unused.back();
    unused.pop_back();
  }
  std::shuffle(guesses.begin(), guesses.end(), random);
  return guesses;
}

std::vector<PlannedCall> plan_calls(const std::deque<moe::LoadedLayer>& layers, fixtures::Workload& workload,
                                    double quality, int rounds, fixtures::Random& random) {
  std::vector<PlannedCall> calls;
  std::array kinds{Kind::plain, Kind::guessed, Kind::repeated};
  for (std::size_t turn = random() % layers.size(); rounds-- > 0;) {
    std::shuffle(kinds.begin(), kinds.end(), random);
    for (const Kind kind : kinds) {
      const moe::LoadedLayer* layer = &layers[turn++ % layers.size()];
      workload.reroute(random);
      if (kind == Kind::repeated) calls.push_back({Kind::before_repeated, layer, workload.expert_ids, {}});
      calls.push_back({kind, layer, workload.expert_ids, guesses_for(workload, quality, random)});
    }
  }
  return calls;
}

GapTiming::Calls summarize(const std::vector<std::vector<PlannedCall>>& series, Kind kind) {
  std::vector<double> seconds;
  std::vector<double> starts;
  for (const std::vector<PlannedCall>& calls : series) {
    for (const PlannedCall& call : calls) {
      if (call.kind != kind) continue;
      seconds.push_back(call.seconds);
      starts.push_back(call.start_seconds);
    }
  }
  return {median(seconds), median(starts), percentile(starts, 99)};
}

}  // namespace

GapTiming time_gaps(const BackendOptions& backend, const Experts& experts, const LayerOptions& options,
                    const GapScenario& scenario, double seconds) {
  constexpr std::size_t kMostCopies = 1024;
  // A series has to wake the workers, so it is long enough to keep its first call out of the 99th percentile.
  const int rounds = scenario.gap_seconds < 0.01 && scenario.tokens <= moe::kShortChunkTokens ? 100 : 3;
  CallSeries series;  // A doorbell must outlive the engine.
  moe::Engine engine(backend);
  Experts without_router = experts;
  without_router.router = {};
  std::deque<moe::LoadedLayer> layers;
  do {
    layers.emplace_back(engine, without_router, options);
  } while (layers.front().layout() != Layout::in_place && layers.size() < kMostCopies &&
           layers.size() * layers.front().weights().bytes() < CeilingProbe::uncached_bytes(engine.topology()));

  fixtures::Random random(1);
  fixtures::Workload workload({experts.hidden_size, experts.intermediate_size, experts.count, scenario.top_k},
                              scenario.tokens, random);
  workload.skipped_slots = scenario.skipped_slots;
  moe::validate(workload.batch());
  const auto all = sample_for(seconds, 1, [&] {
    std::vector<PlannedCall> calls = plan_calls(layers, workload, scenario.quality, rounds, random);
    series.run(engine, scenario, workload.batch(), calls);
    return calls;
  });

  const Counters counters = engine.counters();
  const auto read_ahead = static_cast<double>(counters.look_ahead_calls);
  return {.scenario = scenario,
          .threads = engine.pool().worker_count(),
          .rounds = all.size() * rounds,
          .plain = summarize(all, Kind::plain),
          .guessed = summarize(all, Kind::guessed),
          .repeated = summarize(all, Kind::repeated),
          .share_read_ahead = read_ahead / static_cast<double>(all.size() * rounds),
          .bytes_read_ahead = static_cast<double>(counters.look_ahead_bytes) / std::max(read_ahead, 1.0)};
}

}  // namespace hostmoe::bench
