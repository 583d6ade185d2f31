// A crew is some of the program's own threads, which run the tiles of a few calls while the workers stay asleep.
//
// A runtime that computes other layers on the same cores has a thread on each of them already, and those spin between
// its operators. Handing the cores over would take two wake-ups for each core and call. Beside a busy process it costs
// far more: see WaitPoint::wait_for_peers.
//
// One member, the leader, makes the calls. Each member that computes sits in a worker's seat, which gives it that
// worker's runs and scratch memory. No worker touches a crew's jobs, so those are free.
#pragma once

#include <deque>

#include "cpu_backend/runtime/workplace.hpp"

namespace hostmoe::runtime {

// All crews of a pool share these.
struct CrewSeats {
  struct alignas(kContendedAlignment) Seat {
    std::atomic<bool> is_taken{false};
    std::atomic<int> cpu{kNobody};  // This is where its member was when it sat down.
  };

  std::deque<Seat> all;                     // There is one for each worker.
  std::optional<nanoseconds> fixed_spin{};  // The user's choice applies to members too.
  bool is_spinning_free = false;            // It is not under a tight quota, for one.
};

class Crew {
 public:
  Crew(Workplace& place, CrewSeats& seats, int size) : place_(place), seats_(seats), size_(size) {}

  // The jobs that `calls` runs and waits for on this thread become the crew's. The members leave when it ends.
  void lead(const std::function<void()>& calls);
  void join();

  // Null unless the calling thread is leading a crew of that pool.
  [[nodiscard]] static Crew* led_here(const Workplace& place);

  // This is how the leader waits.
  void lead_until(const std::function<bool()>& is_over, Deadline deadline);

 private:
  [[nodiscard]] int take_seat();
  [[nodiscard]] bool is_on_spare_cpu() const;
  void work_until(int seat, const std::function<bool()>& is_over, Deadline deadline);

  Workplace& place_;
  CrewSeats& seats_;
  int size_;
  std::atomic<bool> is_dismissed_{false};
  WaitPoint unseated_;
};

}  // namespace hostmoe::runtime
