#include "cpu_backend/moe/ahead/coordinator.hpp"

#include <utility>

namespace hostmoe::moe::ahead {

Coordinator::Coordinator(const kernels::KernelTable& table, std::span<const topology::Seat> seats, bool is_forced)
    : table_(table), seats_(seats.begin(), seats.end()), is_forced_(is_forced), followers_(seats.size()) {}

Guess& Coordinator::guess_for(int hidden_size) {
  const std::lock_guard lock(mutex_);
  return guesses_.try_emplace(hidden_size, table_, hidden_size).first->second;
}

bool Coordinator::allows(Target& layer) {
  if (!layer.is_allowed_) layer.is_allowed_ = is_forced_ || governor_.allows(layer.pair_);
  return *layer.is_allowed_ && layer.changes_under_way_ == 0;
}

// Experts that the program has named outlast one call of another layer, since it may name them just before that call.
Briefing Coordinator::begin_call(Target& layer, CallKind kind) {
  const std::lock_guard lock(mutex_);
  call_ = kind;
  withdraw_notice();
  if (kind == CallKind::deferred) return {};
  met_.stage = Stage::nothing;
  if (plan_.stage != Stage::nothing && plan_.layer == &layer) met_ = plan_;
  if (plan_.layer == &layer || !plan_.is_given || std::exchange(plan_.has_waited, true)) plan_.stage = Stage::nothing;
  was_allowed_ = std::exchange(layer.is_allowed_, std::nullopt);

  if (last_called_ != nullptr && kind == CallKind::decoding) {
    last_called_->following_ = &layer;
    last_called_->following_since_ = order_;
  }
  last_called_ = kind == CallKind::decoding ? &layer : nullptr;
  if (kind != CallKind::decoding) return {};

  Briefing briefing{.was_read_ahead = met_.stage == Stage::reading && met_.is_read};
  Target* next = layer.following_since_ == order_ ? layer.following_ : nullptr;
  // A worker that is still in a step of the last guess has the arrays. None can begin one, as there is no notice.
  if (next != nullptr && next->predictor_ && &next->guess_ == &layer.guess_ && plan_.stage == Stage::nothing &&
      allows(*next) && layer.guess_.users().load() == 0) {
    to_guess_ = next;
    briefing.inputs = layer.guess_.inputs();
    briefing.outputs = layer.guess_.outputs();
  }
  return briefing;
}

void Coordinator::end_call(Target& layer, const Outcome& outcome, Counters& counters) {
  const std::lock_guard lock(mutex_);
  const CallKind kind = *std::exchange(call_, std::nullopt);
  Target* next = std::exchange(to_guess_, nullptr);
  if (kind == CallKind::deferred) return post_notice();
  const auto gap = outcome.start - std::exchange(last_end_, outcome.end);
  if (kind == CallKind::prompt || outcome.has_failed) return post_notice();

  const Chunk& chunk = outcome.chunk;
  if (was_allowed_ && !is_forced_ && !chunk.experts.empty())
    governor_.note(layer.pair_, {*was_allowed_, gap, outcome.end - outcome.start, chunk.experts.size()});
  if (was_allowed_.value_or(false)) layer.note_skipped(outcome.skipped_experts);
  if (met_.stage == Stage::reading) {
    const int hits = layer.compare(met_.expectation, chunk.experts, chunk.routes() < chunk.slots());
    if (met_.is_read) {
      counters.look_ahead_calls = 1;
      counters.look_ahead_guesses = met_.expectation.experts().size();
      counters.look_ahead_hits = hits;
    }
  }
  if (next != nullptr && plan_.stage == Stage::nothing) {
    layer.guess_.ask({.called = layer.predictor_ ? &*layer.predictor_ : nullptr,
                      .next = &*next->predictor_,
                      .tokens = chunk.tokens,
                      .top_k = chunk.top_k,
                      .has_outputs = outcome.has_sums,
                      .follows_last = met_.stage == Stage::reading && !met_.is_given});
    plan_.stage = Stage::guessing;
    plan_.layer = next;
    plan_.is_given = false;
  }
  post_notice();
}

void Coordinator::expect(Target& layer, const Expectation& expectation) {
  const std::lock_guard lock(mutex_);
  if (allows(layer)) plan_reading(layer, expectation, true);
}

void Coordinator::plan_reading(Target& layer, const Expectation& expectation, bool is_given) {
  plan_ = {Stage::reading, &layer, layer.without_absent(expectation, !is_given), is_given};
  plan_.is_read = !plan_.expectation.experts().empty() && (is_forced_ || layer.is_guessed_well());
  post_notice();
}

// The notice is withdrawn while its contents change, so a worker that sees one number before and after has read them
// whole.
void Coordinator::post_notice() {
  withdraw_notice();
  if (call_ || plan_.stage == Stage::nothing || (plan_.stage == Stage::reading && !plan_.is_read)) return;
  notice_.layer.store(plan_.layer, std::memory_order_release);
  if (plan_.stage == Stage::reading) {
    int count = 0;
    for (const int expert : plan_.expectation.experts())
      notice_.experts[count++].store(expert, std::memory_order_release);
    notice_.count.store(count, std::memory_order_release);
  }
  notice_.number.store(notice_.number.load() + static_cast<std::uint64_t>(plan_.stage), std::memory_order_release);
}

void Coordinator::withdraw_notice() {
  if (const std::uint64_t number = notice_.number.load(); number % kStages != 0)
    notice_.number.store(round_up(number, kStages));
}

// A child of fork() has no workers, and may have their flags raised and the mutex locked.
void Coordinator::forget_layers() {
  if (origin_.inherited()) return;
  {
    const std::lock_guard lock(mutex_);
    ++order_;
    last_called_ = to_guess_ = plan_.layer = nullptr;
    plan_.stage = Stage::nothing;
    withdraw_notice();
  }
  await_followers();
}

Coordinator::Change::Change(Target& layer) : layer_(layer) {
  Coordinator& coordinator = *layer.coordinator;
  {
    const std::lock_guard lock(coordinator.mutex_);
    ++layer.changes_under_way_;
    if (coordinator.to_guess_ == &layer) coordinator.to_guess_ = nullptr;
    if (coordinator.plan_.layer == &layer) coordinator.plan_.stage = Stage::nothing;
    coordinator.post_notice();
  }
  coordinator.await_followers();
}

Coordinator::Change::~Change() {
  const std::lock_guard lock(layer_.coordinator->mutex_);
  --layer_.changes_under_way_;
}

void Coordinator::await_followers() {
  for (const Follower& follower : followers_) {
    if (const std::uint64_t seen = follower.stints.load(); seen % 2 == 1)
      stint_ended_.sleep([&] { return follower.stints.load() != seen; });
  }
}

bool Coordinator::is_paused() const {
  const std::lock_guard lock(mutex_);
  return governor_.is_paused();
}

void Coordinator::count(Counters& counters) const {
  for (const Follower& follower : followers_) counters.look_ahead_bytes += follower.bytes_read.load();
  const std::lock_guard lock(mutex_);
  counters.look_ahead_pauses = governor_.pauses();
}

// A reader keeps its flag raised from step to step, since raising it waits for all the loads that are under way.
bool Coordinator::step(int worker, const runtime::StandIn& stand_in) noexcept {
  Follower& follower = followers_[worker];
  const std::uint64_t notice = notice_.number.load();
  const auto stage = static_cast<Stage>(notice % kStages);
  if (notice != follower.notice) rest(worker);
  if (stage == Stage::nothing || (notice == follower.notice && follower.has_finished)) return false;
  // This comes after the notice, so that all workers agree on who was replaced before it was posted.
  const int replaced = stand_in.replaced();
  if (replaced == worker) return false;
  if (follower.stints.load(std::memory_order_relaxed) % 2 == 0) {
    follower.stints.fetch_add(1);
    if (notice_.number.load() != notice) return true;
  }
  if (stage == Stage::guessing) return take_guessing_step(notice);
  if (notice != follower.notice && !begin_reading(worker, replaced, notice)) return true;
  const std::size_t bytes = follower.reader.step();
  follower.bytes_read.store(follower.bytes_read.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
  follower.has_finished = bytes == 0;
  if (follower.has_finished) rest(worker);
  return true;
}

void Coordinator::rest(int worker) noexcept {
  std::atomic<std::uint64_t>& stints = followers_[worker].stints;
  if (stints.load(std::memory_order_relaxed) % 2 == 0) return;
  stints.fetch_add(1);
  stint_ended_.notify_all();
}

// A replaced worker sleeps, so the next one under the same L3 reads its shares too.
bool Coordinator::begin_reading(int worker, int replaced, std::uint64_t notice) {
  constexpr double kShareOfCaches = 0.6;  // With more, the first experts are evicted again before they are used.
  const Target* layer = notice_.layer.load(std::memory_order_acquire);
  Expectation expectation;
  for (int i = 0; i < notice_.count.load(std::memory_order_acquire); ++i)
    expectation.add(notice_.experts[i].load(std::memory_order_acquire));
  if (notice_.number.load() != notice) return false;

  const auto is_near = [&](int other) {
    return other < std::ssize(seats_) && seats_[other].cache_domain == seats_[worker].cache_domain;
  };
  const bool covers = replaced != runtime::kNobody && is_near(replaced) &&
                      worker == (is_near(replaced + 1) ? replaced + 1 : replaced - 1);
  const double room = kShareOfCaches * static_cast<double>(seats_[worker].cache_bytes) * (covers ? 2 : 1);
  followers_[worker].reader = {layer->weights,
                               layer->zones,
                               expectation,
                               {worker, covers ? replaced : runtime::kNobody},
                               static_cast<std::size_t>(room)};
  followers_[worker].notice = notice;
  return true;
}

bool Coordinator::take_guessing_step(std::uint64_t notice) {
  Target* layer = notice_.layer.load(std::memory_order_acquire);
  if (notice_.number.load() != notice) return false;
  Guess& guess = layer->guess_;
  if (!guess.has_step()) return false;
  guess.users().fetch_add(1);
  if (const auto expectation = notice_.number.load() == notice ? guess.step() : std::nullopt) {
    // No other guess can have been asked while this one has a user.
    const std::lock_guard lock(mutex_);
    if (plan_.stage == Stage::guessing && plan_.layer == layer) plan_reading(*layer, *expectation, false);
  }
  guess.users().fetch_sub(1);
  return true;
}

}  // namespace hostmoe::moe::ahead
