// Finds out whether looking ahead saves time, which differs by machine, model and moment.
//
// Now and then it holds a trial. Each layer then has pairs of calls, one with and one without, in random order. A pair
// is won if the call with it took less time, counting the gap before it too: reading ahead can slow the program's own
// thread. Pairs cancel what differs between layers or drifts, and counting wins ignores a call that was interrupted.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>

namespace hostmoe::moe::ahead {

// One thread at a time may use it.
class Governor {
 public:
  struct Timing {
    bool looked_ahead;
    std::chrono::nanoseconds gap;
    std::chrono::nanoseconds call;
    std::size_t experts;  // The call has read so many, and at least one.
  };

  // Each layer keeps one.
  struct Pair {
    std::optional<Timing> first;
    int trial = 0;
  };

  // Whether to look ahead for a layer's next call.
  [[nodiscard]] bool allows(const Pair& pair);

  // Takes each call for which that was asked.
  void note(Pair& pair, const Timing& timing);

  [[nodiscard]] bool is_paused() const { return mode_ == Mode::off; }
  [[nodiscard]] std::uint64_t pauses() const { return pauses_; }

 private:
  enum class Mode { on, off, trial };

  // The first calls learn the order of the layers and touch new pages, so they would make a poor trial.
  static constexpr int kWarmingCalls = 256;
  static constexpr int kShortestPause = 2048;

  [[nodiscard]] bool is_half_done(const Pair& pair) const { return pair.first && pair.trial == trial_; }
  void end_trial(bool pays);

  Mode mode_ = Mode::on;
  int calls_until_trial_ = kWarmingCalls;
  int next_pause_ = kShortestPause;
  int trial_ = 0;
  int pairs_ = 0;
  int lead_ = 0;  // This is the pairs that were won, less those that were lost.
  std::uint64_t pauses_ = 0;
  std::minstd_rand coin_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): it only has to break up patterns
};

}  // namespace hostmoe::moe::ahead
