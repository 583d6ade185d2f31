#include "cpu_backend/moe/ahead/governor.hpp"

#include <algorithm>
#include <cstdlib>

namespace hostmoe::moe::ahead {
namespace {

// Reading ahead takes more power than spinning, so a tie is not enough.
bool is_won(const Governor::Timing& with, const Governor::Timing& without) {
  constexpr double kLeastGain = 0.01;
  const auto plain_call =
      without.call * (1.0 * static_cast<double>(with.experts) / static_cast<double>(without.experts));
  return with.gap + with.call < without.gap + plain_call * (1 - kLeastGain);
}

}  // namespace

bool Governor::allows(const Pair& pair) {
  if (mode_ != Mode::trial) return mode_ == Mode::on;
  return is_half_done(pair) ? !pair.first->looked_ahead : std::bernoulli_distribution()(coin_);
}

void Governor::note(Pair& pair, const Timing& timing) {
  // If 42% of the pairs are won, as with no gain and 5% of noise, one trial in 170 reaches this lead.
  constexpr int kDecisiveLead = 16;
  constexpr int kMostPairs = 128;
  if (mode_ != Mode::trial) {
    if (--calls_until_trial_ > 0) return;
    mode_ = Mode::trial;
    ++trial_;
    pairs_ = lead_ = 0;
    return;
  }
  if (!is_half_done(pair) || pair.first->looked_ahead == timing.looked_ahead) {
    pair = {timing, trial_};
    return;
  }
  lead_ += (timing.looked_ahead ? is_won(timing, *pair.first) : is_won(*pair.first, timing)) ? 1 : -1;
  pair.first.reset();
  if (++pairs_ == kMostPairs || std::abs(lead_) == kDecisiveLead) end_trial(lead_ == kDecisiveLead);
}

// Half of a trial's calls go the wrong way. At these distances, that is about 1% of all calls.
void Governor::end_trial(bool pays) {
  constexpr int kCallsWhileItPays = 4096;
  constexpr int kLongestPause = 16384;
  mode_ = pays ? Mode::on : Mode::off;
  calls_until_trial_ = pays ? kCallsWhileItPays : next_pause_;
  next_pause_ = pays ? kShortestPause : std::min(2 * next_pause_, kLongestPause);
  pauses_ += pays ? 0 : 1;
}

}  // namespace hostmoe::moe::ahead
