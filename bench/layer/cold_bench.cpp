#include "bench/layer/cold_bench.hpp"

#include "base/errors.hpp"
#include "bench/statistics.hpp"
#include "cpu_backend/moe/store/holding.hpp"
#include "sources/source.hpp"

namespace hostmoe::bench {

ColdTiming time_cold_calls(Backend& backend, const Experts& experts, Files files, LayerOptions options, int top_k,
                           int tokens, int skipped_slots, double seconds) {
  options.layout = Layout::in_place;
  const std::vector<moe::GivenProjection> projections = moe::projections_of(experts);
  const auto make_cold = [&] {
    for (const moe::GivenProjection& given : projections) {
      for (int expert = 0; expert < experts.count; ++expert) given.projection.source.rows->release(expert);
    }
    drop_from_page_cache(files);
  };
  const std::size_t expert_bytes = moe::packed_expert_bytes(projections, options);
  fixtures::Random random(1);
  fixtures::Workload workload({experts.hidden_size, experts.intermediate_size, experts.count, top_k}, tokens, random);
  workload.skipped_slots = skipped_slots;

  std::vector<double> calls;
  std::vector<double> needed;
  std::vector<double> read;
  std::vector<double> preads;
  for (const Clock::time_point begin = Clock::now(); calls.size() < 3 || seconds_since(begin) < seconds;) {
    // A new layer takes all of its experts for absent, as one does that has found memory to be short.
    const Layer layer = backend.load(experts, options);
    workload.reroute(random);
    make_cold();
    const double read_before = bytes_read_from_storage();
    calls.push_back(seconds_for([&] { layer.forward(workload.batch()); }));
    read.push_back(bytes_read_from_storage() - read_before);
    needed.push_back(static_cast<double>(workload.active_experts() * expert_bytes));

    make_cold();
    const int matrices = static_cast<int>(projections.size());
    preads.push_back(
        time_reads(files, workload.active_experts() * matrices, expert_bytes / matrices, Reading::cached, random));
  }
  if (median(read) < median(needed) / 2) {
    throw other_error(
        "the checkpoint stays in memory: another process has mapped it, or its file system has no disk of its own");
  }
  return {tokens, static_cast<int>(calls.size()), median(calls), median(needed), median(read), median(preads)};
}

}  // namespace hostmoe::bench
