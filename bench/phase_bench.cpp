#include "bench/phase_bench.hpp"

#include <array>
#include <numeric>

#include "bench/statistics.hpp"
#include "cpu_backend/moe/forward_job.hpp"
#include "cpu_backend/runtime/tile_shares.hpp"

namespace hostmoe::bench {
namespace {

constexpr std::array<std::string_view, 4> kPhaseNames = {"count", "prepare", "gate_up", "down"};

// Over all chunks of a call.
struct PhaseRecord {
  int tiles = 0;
  double seconds = 0;
  double serial_seconds = 0;
  double busy_seconds = 0;
};

class TimedJob final : public runtime::Job {
 public:
  TimedJob(moe::Engine& engine, const moe::PackedLayer& layer, const Batch& batch, bool weighs)
      : dealt(weighs ? engine.placement().seats.size() : 0),
        job_(engine, layer, batch),
        partitions_(engine.partitions()),
        threads_(engine.pool().thread_slots()) {}

  bool next_phase(runtime::Phase& phase) override {
    const Clock::time_point now = Clock::now();
    if (current_ != nullptr) current_->seconds += std::chrono::duration<double>(now - began_).count();
    began_ = now;
    if (!job_.next_phase(phase)) return false;
    current_ = &records_[step()];
    current_->serial_seconds += seconds_since(now);
    current_->tiles += std::accumulate(phase.tiles.begin(), phase.tiles.end(), 0);
    if (!dealt.empty()) weigh(phase);
    return true;
  }

  void run_tile(runtime::TileId tile) override {
    const Clock::time_point start = Clock::now();
    job_.run_tile(tile);
    threads_[tile.thread].busy_seconds[step()] += seconds_since(start);
  }

  [[nodiscard]] PhaseRecord record(std::size_t phase) const {
    PhaseRecord total = records_[phase];
    for (const Thread& thread : threads_) total.busy_seconds += thread.busy_seconds[phase];
    return total;
  }

  std::vector<double> dealt;  // weights, for each worker

 private:
  struct alignas(runtime::kContendedAlignment) Thread {
    std::array<double, kPhaseNames.size()> busy_seconds{};
  };

  [[nodiscard]] std::size_t step() const { return static_cast<std::size_t>(job_.step()); }

  void weigh(const runtime::Phase& phase) {
    for (int partition = 0, worker = 0; partition < std::ssize(partitions_); ++partition) {
      const int workers = partitions_[partition].workers;
      for (int rank = 0, tile = 0; rank < workers; ++rank, ++worker) {
        for (; tile < runtime::first_tile_of(rank + 1, workers, phase.tiles[partition]); ++tile) {
          dealt[worker] += static_cast<double>(job_.tile_weights({partition, tile}));
        }
      }
    }
  }

  moe::ForwardJob job_;
  std::span<const topology::Partition> partitions_;
  std::vector<Thread> threads_;
  std::array<PhaseRecord, kPhaseNames.size()> records_{};
  PhaseRecord* current_ = nullptr;
  Clock::time_point began_;
};

double median_of(const std::vector<PhaseRecord>& records, auto measure) {
  std::vector<double> values(records.size());
  std::ranges::transform(records, values.begin(), measure);
  return median(values);
}

}  // namespace

PhaseBench::PhaseBench(const BackendOptions& backend, const Experts& experts, int top_k, const LayerOptions& options)
    : engine_(backend), layer_(engine_, experts, options), top_k_(top_k) {}

PhaseTimings PhaseBench::run(int tokens, double seconds) {
  Workload workload({layer_.hidden_size, layer_.intermediate_size, layer_.experts, top_k_}, tokens, random_);
  const auto workers = static_cast<double>(engine_.placement().seats.size());

  TimedJob warm_up(engine_, layer_, workload.batch(), true);
  engine_.pool().run(warm_up);
  warm_up.rethrow();
  const double mean = std::accumulate(warm_up.dealt.begin(), warm_up.dealt.end(), 0.0) / workers;
  const auto [least, most] = std::ranges::minmax(warm_up.dealt);
  PhaseTimings timings{tokens, {}, least / mean, most / mean};

  std::array<std::vector<PhaseRecord>, kPhaseNames.size()> records;
  for (const Clock::time_point begin = Clock::now(); records[0].empty() || seconds_since(begin) < seconds;) {
    workload.reroute(random_);
    TimedJob job(engine_, layer_, workload.batch(), false);
    engine_.pool().run(job);
    job.rethrow();
    for (std::size_t phase = 0; phase < records.size(); ++phase) records[phase].push_back(job.record(phase));
  }
  for (std::size_t phase = 0; phase < records.size(); ++phase) {
    const std::vector<PhaseRecord>& calls = records[phase];
    if (calls.front().tiles == 0) continue;
    timings.phases.push_back(
        {kPhaseNames[phase], calls.front().tiles, median_of(calls, &PhaseRecord::seconds),
         median_of(calls, &PhaseRecord::serial_seconds),
         median_of(calls, [&](const PhaseRecord& call) { return call.busy_seconds / call.seconds / workers; })});
  }
  return timings;
}

}  // namespace hostmoe::bench
