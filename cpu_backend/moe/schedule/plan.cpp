#include "cpu_backend/moe/schedule/plan.hpp"

#include <algorithm>

namespace hostmoe::moe {
namespace {

PlannedPhase deal(const Cut& cut, std::span<const topology::Partition> partitions) {
  PlannedPhase phase{cut.kind(), {}, {}};
  for (int partition = 0; partition < std::ssize(partitions); ++partition) {
    const int tiles = phase.tiles.emplace_back(cut.tile_count(partition));
    const int workers = partitions[partition].workers;
    for (int rank = 0, tile = 0; rank < workers; ++rank) {
      Cost& dealt = phase.dealt.emplace_back();
      for (; tile < topology::first_tile_of(rank + 1, workers, tiles); ++tile) dealt += cut.cost(partition, tile);
    }
  }
  return phase;
}

}  // namespace

std::vector<PlannedPhase> plan_call(const Outline& outline, std::span<const std::int32_t> expert_ids, int top_k) {
  const auto after = [&](const Chunk& chunk) {
    return chunk.next(std::ssize(expert_ids) / top_k, outline.most_chunk_tokens);
  };
  std::vector<PlannedPhase> phases;
  std::vector<RouteGroup> groups;
  for (Chunk chunk = after({.top_k = top_k}); chunk.tokens > 0; chunk = after(chunk)) {
    std::vector<int> routes(outline.experts);
    for (const std::int32_t id : expert_ids.subspan(chunk.first_token * top_k, chunk.slots())) {
      if (id >= 0 && id < outline.experts) ++routes[id];
    }
    form_groups(routes, groups);
    chunk.groups = groups;
    for (const PhaseKind kind : outline.phases) {
      PlannedPhase phase = deal(Cut(kind, outline, chunk), outline.partitions);
      if (std::ranges::max(phase.tiles) > 0) phases.push_back(std::move(phase));
    }
  }
  return phases;
}

}  // namespace hostmoe::moe
