#include "cpu_backend/runtime/crew.hpp"

namespace hostmoe::runtime {
namespace {

thread_local Crew* led_crew = nullptr;

}  // namespace

Crew* Crew::led_here(const Workplace& place) {
  return led_crew != nullptr && &led_crew->place_ == &place ? led_crew : nullptr;
}

void Crew::lead(const std::function<void()>& calls) {
  struct Leading {
    Crew& crew;
    Crew* outer = std::exchange(led_crew, &crew);
    ~Leading() {
      led_crew = outer;
      crew.is_dismissed_.store(true);
      crew.place_.helpers.notify_all();
      crew.unseated_.notify_all();
    }
  } const leading{*this};
  calls();
}

// A member that returns goes to spin at its runtime's barrier. So one without a seat sleeps here instead, unless that
// spinning takes neither a CPU nor a quota from those who compute.
void Crew::join() {
  const NoThreadCancel no_cancel;
  const auto is_dismissed = [this] { return is_dismissed_.load(); };
  if (is_dismissed()) return;
  if (const int seat = take_seat(); seat != kNobody) return work_until(seat, is_dismissed, {});
  if (!is_on_spare_cpu()) unseated_.sleep(is_dismissed);
}

// That is the second CPU of a core whose seat is taken.
bool Crew::is_on_spare_cpu() const {
  const int near = place_.stand_in.worker_on_this_core();
  return near != kNobody && seats_.is_spinning_free && seats_.all[near].cpu.load() != sched_getcpu();
}

// The seats may all belong to another crew, which leaves when its own calls are done and tells nobody. So a leader
// without one looks again now and then.
void Crew::lead_until(const std::function<bool()>& is_over, Deadline deadline) {
  constexpr nanoseconds kBetweenLooks = std::chrono::milliseconds(1);
  while (!is_over() && !has_passed(deadline)) {
    if (const int seat = take_seat(); seat != kNobody) return work_until(seat, is_over, deadline);
    place_.onlookers.sleep(is_over, Clock::now() + kBetweenLooks);
  }
}

// The seat of this core has the rows that lie on its NUMA node. If there are more members than seats, then a member
// whose core is taken stays out, since it would only compete with the one that is there and leave another core idle.
int Crew::take_seat() {
  const int count = static_cast<int>(seats_.all.size());
  const int near = place_.stand_in.worker_on_this_core();
  const bool only_near = size_ > count && near != kNobody && place_.stand_in.knows_cores();
  for (int step = 0; step < (only_near ? 1 : count); ++step) {
    const int seat = (std::max(near, 0) + step) % count;
    if (seats_.all[seat].is_taken.load() || seats_.all[seat].is_taken.exchange(true)) continue;
    seats_.all[seat].cpu.store(sched_getcpu());
    return seat;
  }
  return kNobody;
}

void Crew::work_until(int seat, const std::function<bool()>& is_over, Deadline deadline) {
  SpinBudget budget(seats_.fixed_spin.value_or(SpinBudget::kLeast));
  // Nobody will come for the runs of empty seats, so there is no reason to wait before searching for those.
  const bool has_empty_seats = size_ < std::ssize(seats_.all);
  const auto must_stop = [&](bool /*has_run_tile*/ = false) { return is_over() || has_passed(deadline); };
  while (!must_stop()) {
    const auto served =
        place_.foreground.work({seat, seat, /*is_in_crew=*/true}, has_empty_seats ? no_spin : budget, must_stop);
    const auto has_news = [&] { return is_over() || place_.foreground.epoch() != served; };
    seats_.fixed_spin ? place_.helpers.wait(budget, has_news, deadline)
                      : place_.helpers.wait_for_peers(has_news, deadline);
  }
  seats_.all[seat].is_taken.store(false);
}

}  // namespace hostmoe::runtime
