// Uses the gap between two calls, in which the GPU works and the memory would be idle, to read the experts that the
// next call will probably want. Calls and Layer::expect tell it what happens, and spinning workers ask it what to do.
//
//   a call ends ─► guessing ─► reading ─► the expected layer's call begins
//                                 ▲
//                  Layer::expect ─┘
//
// It learns which layer follows which from the calls themselves, so a replayed CUDA graph needs nothing more.
//
// Those who tell it something take a mutex, for a moment. Workers take none: they follow a notice, of which every
// change has a new number. While a worker follows one it raises a flag of its own, and whoever takes weights away first
// withdraws the notice and then waits for the flags.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "cpu_backend/moe/ahead/reader.hpp"
#include "cpu_backend/moe/ahead/target.hpp"
#include "cpu_backend/runtime/fork_guard.hpp"
#include "cpu_backend/runtime/idle_work.hpp"
#include "hostmoe/counters.hpp"

namespace hostmoe::moe::ahead {

// What a call is told as it begins.
struct Briefing {
  bool was_read_ahead = false;

  // Unless they are null, it copies its hidden states and its sums here, as floats.
  float* inputs = nullptr;
  float* outputs = nullptr;
};

// What a call reports as it ends.
struct Outcome {
  bool has_failed;
  bool has_sums;
  const Chunk& chunk;  // A call that decodes has only one.
  const std::uint8_t* skipped_experts;
  runtime::Clock::time_point start;
  runtime::Clock::time_point end;
};

class Coordinator final : public runtime::IdleWork {
 public:
  enum class CallKind {
    decoding,  // It is one short chunk.
    prompt,
    deferred,  // It is the rest of the call before, and runs in the gap.
  };

  // `is_forced` turns it on whatever trials would find.
  Coordinator(const kernels::KernelTable& table, std::span<const topology::Seat> seats, bool is_forced);

  [[nodiscard]] const kernels::KernelTable& kernels() const { return table_; }
  [[nodiscard]] std::span<const topology::Seat> seats() const { return seats_; }
  [[nodiscard]] Guess& guess_for(int hidden_size);

  // Foreground calls, which run one at a time, call these two. The second adds to the call's counters.
  Briefing begin_call(Target& layer, CallKind kind);
  void end_call(Target& layer, const Outcome& outcome, Counters& counters);

  // See Layer::expect. The experts must be the layer's.
  void expect(Target& layer, const Expectation& expectation);

  // When it returns, no worker reads any layer, and none will until that is called or expected again.
  void forget_layers();

  // While it lives, no worker reads the layer.
  class Change {
   public:
    explicit Change(Target& layer);
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change();

   private:
    Target& layer_;
  };

  // Whether the latest trial has found that it does not pay. Calls still count towards the next trial.
  [[nodiscard]] bool is_paused() const;

  // Sets those of the counters that are not a layer's.
  void count(Counters& counters) const;

  bool step(int worker, const runtime::StandIn& stand_in) noexcept override;
  void rest(int worker) noexcept override;

 private:
  enum class Stage : std::uint64_t { nothing, guessing, reading };
  static constexpr std::uint64_t kStages = 4;

  // What is being done for the next call.
  struct Plan {
    Stage stage = Stage::nothing;
    Target* layer = nullptr;
    Expectation expectation{};
    bool is_given = false;  // It comes from Layer::expect.
    bool is_read = false;
    bool has_waited = false;  // Another layer's call has come first.
  };

  struct alignas(runtime::kContendedAlignment) Notice {
    std::atomic<std::uint64_t> number{0};  // Its remainder by kStages is the stage.
    std::atomic<Target*> layer{nullptr};
    std::atomic<int> count{0};
    std::array<std::atomic<int>, Expectation::kMostExperts> experts{};
  };

  struct alignas(runtime::kContendedAlignment) Follower {
    std::atomic<std::uint64_t> stints{0};  // It is odd while the worker follows a notice.
    std::atomic<std::uint64_t> bytes_read{0};
    std::uint64_t notice = 0;  // The reader is for the notice of this number.
    bool has_finished = true;
    Reader reader;
  };

  // These need the mutex.
  [[nodiscard]] bool allows(Target& layer);
  void plan_reading(Target& layer, const Expectation& expectation, bool is_given);
  void post_notice();
  void withdraw_notice();

  void await_followers();
  [[nodiscard]] bool begin_reading(int worker, int replaced, std::uint64_t notice);
  [[nodiscard]] bool take_guessing_step(std::uint64_t notice);

  const kernels::KernelTable& table_;
  const std::vector<topology::Seat> seats_;
  const bool is_forced_;
  const runtime::ForkGuard origin_;
  std::vector<Follower> followers_;
  runtime::WaitPoint stint_ended_;
  Notice notice_;

  alignas(runtime::kContendedAlignment) mutable std::mutex mutex_;
  std::optional<CallKind> call_;  // This is the one that is running.
  Target* last_called_ = nullptr;
  runtime::Clock::time_point last_end_;
  std::uint64_t order_ = 1;  // A layer's `following_` counts only if it was learnt since this last rose.
  Target* to_guess_ = nullptr;
  Plan plan_;
  Plan met_;  // These are the plan and the governor's answer that the running call has met.
  std::optional<bool> was_allowed_;
  Governor governor_;
  std::map<int, Guess> guesses_;
};

}  // namespace hostmoe::moe::ahead
