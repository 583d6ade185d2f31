#include "cpu_backend/moe/schedule/plan.hpp"

#include <bitset>
#include <utility>

namespace hostmoe::moe {
namespace {

Cost cost_of_run(const Cut& cut, const MatrixOutline& matrix, int run) {
  Cost cost;
  std::pair<int, int> cached_band{-1, -1};  // This is an expert and a first row.
  std::bitset<kBandRows> cached_rows;
  const auto add = [&](const Piece& piece, const std::optional<Piece>& /*next*/) {
    if (const std::pair band(piece.group.expert, piece.band.first); std::exchange(cached_band, band) != band)
      cached_rows.reset();
    const int rows = piece.fragment ? kernels::kPanelRows / matrix.matrices : piece.rows.count;
    const int first = piece.rows.first - piece.band.first + piece.fragment.value_or(0) * rows;
    const std::bitset<kBandRows> used = ~std::bitset<kBandRows>() >> (kBandRows - rows) << first;
    const auto new_rows = static_cast<double>((used & ~cached_rows).count());
    cached_rows |= used;
    const double row_weights = 1.0 * matrix.matrices * matrix.columns;
    cost += {new_rows * row_weights, 2 * rows * row_weights * piece.group.count,
             rows * row_weights * work_of(piece.group.count)};
  };
  for (int tile = 0; tile < cut.run_length(); ++tile)
    cut.for_each_piece(run * cut.run_length() + tile, std::nullopt, add);
  return cost;
}

}  // namespace

std::vector<PlannedPhase> plan_call(const Outline& outline, std::span<const std::int32_t> expert_ids, int top_k) {
  const auto after = [&](const Chunk& chunk) {
    return chunk.next(std::ssize(expert_ids) / top_k, outline, outline.limits);
  };
  std::vector<PlannedPhase> phases;
  std::vector<ExpertRoutes> room(outline.experts);
  for (Chunk chunk = after({.top_k = top_k}); chunk.tokens > 0; chunk = after(chunk)) {
    std::vector<int> routes(outline.experts);
    for (const std::int32_t id : expert_ids.subspan(chunk.first_token * top_k, chunk.slots())) {
      if (id >= 0 && id < outline.experts) ++routes[id];
    }
    chunk.experts = list_experts(routes, room);
    for (const PhaseKind kind : outline.phases) {
      const Cut cut(kind, outline, chunk);
      if (cut.runs() == 0) continue;
      PlannedPhase& phase = phases.emplace_back(PlannedPhase{kind, cut.runs(), cut.run_length()});
      for (int run = 0; run < cut.runs() && has_products(kind); ++run) {
        phase.dealt.push_back(cost_of_run(cut, kind == PhaseKind::down ? outline.down : outline.first, run));
      }
    }
  }
  return phases;
}

}  // namespace hostmoe::moe
