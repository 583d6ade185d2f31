#include "bench/layer/phase_bench.hpp"

#include <algorithm>
#include <array>

#include "bench/statistics.hpp"
#include "cpu_backend/moe/call/forward_job.hpp"
#include "cpu_backend/moe/schedule/plan.hpp"
#include "cpu_backend/moe/validate.hpp"

namespace hostmoe::bench {
namespace {

// The seconds that one call has spent in one kind of phase.
struct PhaseRecord {
  double seconds = 0;
  double serial_seconds = 0;
  double busy_seconds = 0;
};

using CallRecord = std::array<PhaseRecord, moe::kPhaseNames.size()>;

class TimedJob final : public runtime::Job {
 public:
  TimedJob(moe::Engine& engine, const moe::LoadedLayer& layer, const Batch& batch)
      : job_(engine.workspace(), layer.computation(), batch), threads_(engine.pool().max_threads()) {}

  bool next_phase(runtime::Phase& phase) override {
    const Clock::time_point now = Clock::now();
    if (current_ != nullptr) current_->seconds += std::chrono::duration<double>(now - began_).count();
    began_ = now;
    if (!job_.next_phase(phase)) return false;
    current_ = &record_[kind()];
    current_->serial_seconds += seconds_since(now);
    return true;
  }

  void run_tile(runtime::TileId tile) override {
    threads_[tile.thread].busy_seconds[kind()] += seconds_for([&] { job_.run_tile(tile); });
  }

  void on_end(const std::exception_ptr& error) noexcept override { job_.end(*this, error); }

  [[nodiscard]] CallRecord record() const {
    CallRecord total = record_;
    for (const Thread& thread : threads_) {
      for (std::size_t each = 0; each < total.size(); ++each) total[each].busy_seconds += thread.busy_seconds[each];
    }
    return total;
  }

 private:
  struct alignas(runtime::kContendedAlignment) Thread {
    std::array<double, moe::kPhaseNames.size()> busy_seconds{};
  };

  [[nodiscard]] std::size_t kind() const { return static_cast<std::size_t>(job_.phase_kind()); }

  moe::ForwardJob job_;
  std::vector<Thread> threads_;
  CallRecord record_{};
  PhaseRecord* current_ = nullptr;
  Clock::time_point began_;
};

}  // namespace

CallReport plan_phases(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options,
                       int tokens, int skipped_slots) {
  const topology::Placement placement =
      moe::placement_for(topology::Topology(backend.topology), settings::fill_in(backend));
  const moe::Outline outline = moe::outline_of(experts, options, placement.partitions, backend.workspace_limit);
  fixtures::Random random(1);
  fixtures::Workload routing({1, 1, experts.count, top_k}, tokens, random);
  routing.skipped_slots = skipped_slots;
  routing.reroute(random);
  moe::validate(routing.batch());

  CallReport report{tokens, skipped_slots};
  for (const moe::PhaseKind kind : outline.phases) report.phases.push_back({kind});
  for (const moe::PlannedPhase& phase : moe::plan_call(outline, routing.expert_ids, top_k)) {
    PhaseReport& sum = *std::ranges::find(report.phases, phase.kind, &PhaseReport::kind);
    sum.tiles += phase.runs * phase.run_length;
    sum.workers = std::max(sum.workers, phase.runs);
    moe::Cost total;
    for (const moe::Cost& cost : phase.dealt) total += cost;
    for (const moe::Cost& cost : phase.dealt) {
      report.least_share = std::min(report.least_share, cost.work * phase.runs / total.work);
      report.most_share = std::max(report.most_share, cost.work * phase.runs / total.work);
    }
  }
  std::erase_if(report.phases, [](const PhaseReport& phase) { return phase.tiles == 0; });
  return report;
}

PhaseBench::PhaseBench(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options)
    : engine_(backend), layer_(engine_, experts, options), top_k_(top_k) {}

void PhaseBench::time(CallReport& report, double seconds) {
  fixtures::Workload workload({layer_.hidden_size(), layer_.intermediate_size(), layer_.experts(), top_k_},
                              report.tokens, random_);
  workload.skipped_slots = report.skipped_slots;
  moe::validate(workload.batch());
  const auto timed_call = [&] {
    workload.reroute(random_);
    TimedJob job(engine_, layer_, workload.batch());
    engine_.pool().run(job);
    job.rethrow();
    return job.record();
  };
  timed_call();  // The first call is slow, since it touches the workspace's pages.
  const std::vector<CallRecord> calls = sample_for(seconds, 1, timed_call);

  const int workers = engine_.pool().worker_count();
  for (PhaseReport& phase : report.phases) {
    const auto median_of = [&](auto measure) {
      std::vector<double> values;
      for (const CallRecord& call : calls) values.push_back(measure(call[static_cast<std::size_t>(phase.kind)]));
      return median(values);
    };
    phase.timing = {median_of([](const PhaseRecord& each) { return each.seconds; }),
                    median_of([](const PhaseRecord& each) { return each.serial_seconds; }),
                    median_of([&](const PhaseRecord& each) { return each.busy_seconds / each.seconds / workers; })};
  }
}

}  // namespace hostmoe::bench
