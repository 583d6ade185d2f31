#include "cpu_backend/cuda/watch_list.hpp"

#include <utility>

namespace hostmoe::cuda {

void WatchList::announce(StagingArea& area) {
  if (area.watch.announced.fetch_add(1) > 0) return;
  StagingArea* first = arrivals_.load();
  do {
    area.watch.next = first;
  } while (!arrivals_.compare_exchange_weak(first, &area));
}

int WatchList::answer() noexcept {
  for (StagingArea* arrived = arrivals_.load() != nullptr ? arrivals_.exchange(nullptr) : nullptr;
       arrived != nullptr;) {
    StagingArea* next = std::exchange(arrived->watch.next, watched_);
    watched_ = std::exchange(arrived, next);
  }
  int started = 0;
  for (StagingArea** place = &watched_; *place != nullptr;) {
    StagingArea& area = **place;
    StagingArea* next = area.watch.next;  // An announcer may overwrite it once the count is 0.
    const bool answers = area.answer(engine_);
    if (answers) ++started;
    if (answers && area.watch.announced.fetch_sub(1) == 1) {
      *place = next;
    } else {
      place = &area.watch.next;
    }
  }
  return started;
}

}  // namespace hostmoe::cuda
