#include "cpu_backend/runtime/worker.hpp"

#include <thread>

namespace hostmoe::runtime {
namespace {

// Idle work takes the place of the pauses in a spin, and so keeps to all the rules that limit spinning.
struct DoingIdleWork {
  Workplace& place;
  int worker;

  void step() const {
    if (place.idle_work == nullptr || !place.idle_work->step(worker, place.stand_in)) relax_cpu();
  }
  void end() const {
    if (place.idle_work != nullptr) place.idle_work->rest(worker);
  }
};

}  // namespace

void Worker::serve(Errand errand, const std::function<bool()>& is_over, Deadline deadline) {
  const Orders orders{errand, is_over, deadline};
  for (State state = State::idle; state != State::done;) {
    state = next_state(orders, state);
    if (state == State::recalled) place_.stand_in.take_core_back(index_);
    if (state == State::foreground) run_foreground_tiles(orders);
    if (state == State::background) run_background_tiles(orders);
    if (state == State::watching) watch_doorbell(orders);
    if (state == State::idle) idle(orders);
    if (state == State::standing_by) stand_by(orders);
    if (state == State::in_task && !run_tasks()) state = State::idle;  // See next_state.
  }
}

// Asking whether there is a task can mean reading every shard. So a worker that has just run one does not ask, but
// simply tries for another.
Worker::State Worker::next_state(const Orders& orders, State previous) const {
  if (orders.are_done()) return State::done;
  const int first = std::min(static_cast<int>(previous) + 1, kWorkingStates);
  for (int step = 0; step < kWorkingStates; ++step) {
    const auto state = static_cast<State>((first + step) % kWorkingStates);
    if ((state == State::in_task && previous == state) || has_work_in(state, orders.errand)) return state;
  }
  return must_stand_by(orders.errand) ? State::standing_by : State::idle;
}

// A caller runs only foreground tiles in a worker's place, so a replaced worker still runs tasks and the background.
bool Worker::has_work_in(State state, Errand errand) const {
  if (state == State::foreground)
    return place_.foreground.has_news_for_workers(served_foreground_) && !must_stand_by(errand);
  if (state == State::background) return has_background_tiles(errand);
  if (errand != Errand::lifetime) return false;
  if (state == State::recalled) return place_.stand_in.is_recalled(index_);
  if (state == State::watching) return place_.doorbell.unwatched() && !is_replaced();
  return place_.tasks.has_task();
}

// A task that is awaited, or that holds up the queue, may be loading a layer while all the workers of this node wait
// for it. So a worker that waits inside a task runs a load's tiles. Other background tiles it leaves alone unless it
// waits for the background itself, since they can be long, and whoever waits for them can run them.
bool Worker::has_background_tiles(Errand errand) const {
  const JobQueue& queue = place_.background;
  if (errand == Errand::lifetime) return cpu_.has_tiles_to_take(queue);
  if (errand == Errand::give_way || queue.epoch() == served_background_) return false;
  if (errand == Errand::await_background) return true;
  return queue.has_local_tiles() && (errand == Errand::await_task || !place_.foreground.is_running_job());
}

// Only the outermost errand can take the core back, so on the others a replaced worker has to run tiles as it is.
// A background tile still leaves the core to a caller who is using it.
bool Worker::must_stand_by(Errand errand) const {
  if (errand == Errand::give_way) return is_replaced() && place_.stand_in.caller_needs_core();
  return errand == Errand::lifetime && is_replaced();
}

SpinBudget& Worker::budget_on(Errand errand) {
  return errand != Errand::lifetime && errand != Errand::give_way && is_replaced() ? no_spin : budget_;
}

// The worker breaks off when background tiles appear. That costs a call little, since those tiles give way to it.
void Worker::run_foreground_tiles(const Orders& orders) {
  const bool is_outermost = orders.errand == Errand::lifetime;
  const auto must_stop = [&](bool /*has_run_tile*/) {
    return must_stand_by(orders.errand) || has_background_tiles(orders.errand) || (!is_outermost && orders.are_done());
  };
  const auto is_in_hurry = [&] { return is_outermost && (place_.tasks.has_task() || place_.yields_cores()); };
  const auto epoch = place_.foreground.work({index_, index_}, budget_on(orders.errand), must_stop, is_in_hurry);
  served_foreground_ = epoch.value_or(served_foreground_);
}

void Worker::run_background_tiles(const Orders& orders) {
  if (orders.errand == Errand::lifetime) return cpu_.run_tiles(place_, index_);
  const auto must_stop = [&](bool /*has_run_tile*/) { return orders.are_done(); };
  served_background_ = place_.background.work({index_, index_}, no_spin, must_stop).value_or(served_background_);
}

// A GPU can notify nobody, so the watcher has to poll. It often offers its core to other threads, since the one that
// feeds the GPU may be among them; no wait relies on that. After a long silence it naps between looks: the GPU may be
// busy with something long, or its context may have died. A look can wake this very worker, so it must not be part of
// the nap's condition.
void Worker::watch_doorbell(const Orders& orders) {
  constexpr nanoseconds kLongestSpin = std::chrono::milliseconds(50);
  SpinBudget between_offers(std::chrono::microseconds(10));
  DoorbellWatch& doorbell = place_.doorbell;
  const DoingIdleWork pastime{place_, index_};
  if (!doorbell.begin_watch(index_)) return;
  const auto must_leave = [&] { return !doorbell.expecting() || next_state(orders, State::idle) != State::idle; };
  const auto leaves_after_look = [&] {
    doorbell.await_answer();
    doorbell.look();
    return must_leave();
  };
  while (!leaves_after_look()) {
    const Clock::time_point since = doorbell.silent_since();
    if (const Clock::time_point now = Clock::now(); now - since < kLongestSpin) {
      const auto step = [&, may_work = budget_.at(now) > nanoseconds()] {
        if (!may_work) return relax_cpu();
        pastime.step();
        pastime.end();  // A look may start a job.
      };
      if (!WaitPoint::spin(between_offers, now, leaves_after_look, step)) std::this_thread::yield();
      continue;
    }
    const auto has_news = [&] { return doorbell.silent_since() != since || must_leave(); };
    place_.idle.wait(index_, no_spin, has_news, time_of_next_look(since));
  }
  doorbell.end_watch();
  place_.find_watcher();
}

bool Worker::run_tasks() {
  const bool has_run = place_.tasks.run_some(index_);
  place_.stand_in.note_task(index_, false);
  return has_run;
}

// On an inner errand the worker can take neither a task nor the watch, so it idles where no waker counts on it for
// those.
void Worker::idle(const Orders& orders) {
  const auto has_news = [&] { return next_state(orders, State::idle) != State::idle; };
  if (orders.errand != Errand::lifetime)
    return place_.helpers.wait(budget_on(orders.errand), has_news, orders.deadline);
  if (is_crowded_.load() && is_crowded_.exchange(false)) budget_.pause_for_neighbour(Clock::now());
  const bool may_spin = !place_.yields_cores();
  const auto must_stop = [&] { return has_news() || is_crowded_.load() || (may_spin && place_.yields_cores()); };
  place_.idle.wait(index_, may_spin ? budget_ : no_spin, must_stop, {}, DoingIdleWork{place_, index_});
}

// A caller wakes this worker from the worker's own core, before it has returned. If a background tile pre-empted it
// then, the call would last a time slice longer.
void Worker::stand_by(const Orders& orders) {
  std::optional<NoPreemptingOnWaking> polite;
  if (orders.errand == Errand::give_way) polite.emplace();
  if (orders.errand == Errand::lifetime) place_.pass_on_need(index_);
  const auto has_news = [&] { return next_state(orders, State::idle) != State::standing_by; };
  place_.idle.wait(index_, no_spin, has_news, orders.deadline);
  // Wakers have counted on it meanwhile, but it goes back to its tile without looking for a task.
  if (orders.errand == Errand::give_way) place_.pass_on_need(index_);
}

void Worker::give_way() {
  place_.find_watcher();
  const auto may_go_on = [this] { return !place_.foreground.is_running_job() && !must_stand_by(Errand::give_way); };
  if (!may_go_on()) share_.give_way([&](Deadline end) { serve(Errand::give_way, may_go_on, end); });
}

}  // namespace hostmoe::runtime
