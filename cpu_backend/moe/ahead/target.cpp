#include "cpu_backend/moe/ahead/target.hpp"

#include "cpu_backend/moe/ahead/coordinator.hpp"

namespace hostmoe::moe::ahead {
namespace {

constexpr int kAbsencesUntilLeftOut = 3;

}  // namespace

Target::Target(std::shared_ptr<Coordinator> shared, const LayerWeights& held, const Outline& outline,
               const Experts& experts, std::span<const int> expert_map)
    : coordinator(std::move(shared)),
      weights(held),
      zones(make_zones(outline, coordinator->seats())),
      guess_(coordinator->guess_for(experts.hidden_size)),
      absences_(experts.count) {
  skipped_.reserve(experts.count);
  if (experts.router.count == 0) return;
  predictor_.emplace(Predictor{{coordinator->kernels(), experts, expert_map}, std::vector<float>(experts.hidden_size)});
}

Target::~Target() { coordinator->forget_layers(); }

Expectation Target::without_absent(const Expectation& expectation, bool is_own_guess) const {
  Expectation present;
  for (const int expert : expectation.experts()) {
    const bool was_skipped = (!skipped_.empty() && skipped_[expert] != 0) || absences_[expert] == kAbsencesUntilLeftOut;
    if (weights.residency().holds(expert) && !(is_own_guess && was_skipped)) present.add(expert);
  }
  return present;
}

int Target::compare(const Expectation& expectation, std::span<const ExpertRoutes> used, bool has_unused_slots) {
  constexpr float kRate = 0.125F;
  for (const int expert : expectation.experts()) {
    if (has_unused_slots && absences_[expert] < kAbsencesUntilLeftOut) ++absences_[expert];
  }
  int hits = 0;
  for (const ExpertRoutes& routes : used) {
    absences_[routes.expert] = 0;
    hits += expectation.has(routes.expert) ? 1 : 0;
  }
  if (const auto guesses = static_cast<float>(expectation.experts().size()); guesses > 0)
    hit_rate_ += kRate * (static_cast<float>(hits) / guesses - hit_rate_);
  return hits;
}

void Target::note_skipped(const std::uint8_t* mask) {
  mask != nullptr ? skipped_.assign(mask, mask + absences_.size()) : skipped_.clear();
}

}  // namespace hostmoe::moe::ahead
