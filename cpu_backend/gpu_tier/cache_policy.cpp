#include "cpu_backend/gpu_tier/cache_policy.hpp"

#include <cmath>
#include <numeric>
#include <utility>

namespace hostmoe::gpu_tier {
namespace {

// Each token leaves so much of the earlier demand. On Granite, anything from 0.9 to 0.985 hits within a point of this.
constexpr double kDecay = 0.95;

// A newcomer must lead by so many standard deviations of the difference that two equally likely experts would show.
constexpr double kLead = 1.5;

bool is_clearly_ahead(double newcomer, double occupant) {
  return newcomer - occupant > kLead * std::sqrt((newcomer + occupant) * (1 - kDecay) / 2);
}

}  // namespace

// A batch counts as so many tokens in a row, each with its mean routing. A prompt thus sets the cache up for its
// answer.
void Demand::observe(std::span<const std::uint64_t> slots) {
  const double tokens = std::accumulate(slots.begin(), slots.end(), 0.0) / top_k_;
  if (tokens == 0) return;
  const double kept = std::pow(kDecay, tokens);
  for (std::size_t expert = 0; expert < shares_.size(); ++expert)
    shares_[expert] = kept * shares_[expert] + (1 - kept) * static_cast<double>(slots[expert]) / tokens;
}

CachePolicy::CachePolicy(std::vector<int> candidates, int experts, int frames)
    : candidates_(std::move(candidates)), frames_(experts, kNone), occupants_(frames, kNone), is_reserved_(frames) {}

std::optional<int> CachePolicy::frame_of(int expert) const {
  const int frame = frames_[expert];
  return frame == kNone || is_reserved_[frame] ? std::nullopt : std::optional(frame);
}

std::optional<Move> CachePolicy::reserve(const Demand& demand) {
  int newcomer = kNone;
  for (const int expert : candidates_) {
    if (frames_[expert] == kNone && (newcomer == kNone || demand.of(expert) > demand.of(newcomer))) newcomer = expert;
  }
  const auto worth = [&](int frame) { return occupants_[frame] == kNone ? -1 : demand.of(occupants_[frame]); };
  int victim = kNone;
  for (int frame = 0; frame < frames(); ++frame) {
    if (!is_reserved_[frame] && (victim == kNone || worth(frame) < worth(victim))) victim = frame;
  }
  if (newcomer == kNone || victim == kNone) return std::nullopt;
  if (occupants_[victim] != kNone) {
    if (!is_clearly_ahead(demand.of(newcomer), worth(victim))) return std::nullopt;
    frames_[occupants_[victim]] = kNone;
  }
  frames_[newcomer] = victim;
  occupants_[victim] = newcomer;
  is_reserved_[victim] = true;
  return Move{newcomer, victim};
}

void CachePolicy::settle(bool have_arrived) {
  for (int frame = 0; frame < frames(); ++frame) {
    if (is_reserved_[frame] && !have_arrived) frames_[std::exchange(occupants_[frame], kNone)] = kNone;
    is_reserved_[frame] = false;
  }
}

}  // namespace hostmoe::gpu_tier
