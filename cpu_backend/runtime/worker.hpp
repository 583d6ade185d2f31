// One worker: its states, and the one loop that takes it through them.
//
// The worker goes round the five working states, and passes over those in which it has nothing to do. So no kind of
// work can starve another. If it has nothing to do in any, it waits in one of two ways.
//
//    ┌─► recalled ─► foreground ─► background ─► watching ─► in_task ─┐
//    │                                                                │
//    ├──────────────────────── there is more to do ◄──────────────────┤
//    ├─◄ idle ◄─────────────── there is not ◄─────────────────────────┤
//    ├─◄ standing_by ◄──────── there is not, and it is replaced ◄─────┤
//  start               done ◄─ its errand is over ◄───────────────────┘
//
// The loop always runs on an errand, which says when it ends and which states it may enter. The outermost lasts until
// shutdown. A task that waits and a background tile that gives way each run the loop again, on top of themselves.
// The Spin models in workers.pml and background.pml check it, apart from `watching` and the errands of waiting tasks.
#pragma once

#include "cpu_backend/runtime/background.hpp"

namespace hostmoe::runtime {

// A worker takes its core back, watches the doorbell and begins tasks only on its lifetime errand.
enum class Errand {
  lifetime,
  await_turn,        // A task waits for a foreground job, or for a task that runs in order.
  await_task,        // A task waits for one that runs in no order.
  await_background,  // A task waits for a background job.
  give_way,          // A background tile lets foreground jobs overtake it.
};

class alignas(kContendedAlignment) Worker {
 public:
  Worker(Workplace& place, SharedCpu& cpu, int index) : place_(place), cpu_(cpu), index_(index) {}

  // The loop. Unless the deadline ends it, whoever makes `is_over` true must wake the worker. It sleeps in
  // Workplace::idle on its lifetime errand and whenever it stands by, and otherwise in Workplace::helpers.
  void serve(Errand errand, const std::function<bool()>& is_over, Deadline deadline = {});

  // A background tile is never interrupted, but calls this between its steps. Foreground tiles then run on top of it,
  // so the two queues' jobs must share no scratch memory.
  void give_way();

  // Another thread, which is using this worker's core, asks it not to spin for a while.
  void note_crowding() {
    if (!is_crowded_.load()) is_crowded_.store(true);
  }

  [[nodiscard]] SpinBudget& budget() { return budget_; }

 private:
  enum class State {
    recalled,     // It takes its core back from the thread that replaced it.
    foreground,   // It runs tiles of the jobs that have not been marked as background.
    background,   // It runs tiles of loads and background calls.
    watching,     // It polls the doorbell, until there is anything else to do.
    in_task,      // It runs one or two of the users' tasks.
    idle,         // It spins, or does IdleWork, for as long as its budget allows, and then sleeps.
    standing_by,  // It sleeps at once, since another thread has its core. See StandIn.
    done,
  };
  static constexpr int kWorkingStates = 5;

  struct Orders {
    Errand errand;
    const std::function<bool()>& is_over;
    Deadline deadline;

    [[nodiscard]] bool are_done() const { return is_over() || has_passed(deadline); }
  };

  [[nodiscard]] State next_state(const Orders& orders, State previous) const;
  [[nodiscard]] bool has_work_in(State state, Errand errand) const;
  [[nodiscard]] bool has_background_tiles(Errand errand) const;
  [[nodiscard]] bool must_stand_by(Errand errand) const;
  [[nodiscard]] bool is_replaced() const { return place_.stand_in.replaced() == index_; }
  [[nodiscard]] SpinBudget& budget_on(Errand errand);

  void run_foreground_tiles(const Orders& orders);
  void run_background_tiles(const Orders& orders);
  void watch_doorbell(const Orders& orders);
  bool run_tasks();
  void idle(const Orders& orders);
  void stand_by(const Orders& orders);

  Workplace& place_;
  SharedCpu& cpu_;
  int index_;
  SpinBudget budget_;
  BackgroundShare share_;

  // These are the last phases that had no tile left for this worker. Outside a task, SharedCpu has the second.
  Epoch served_foreground_ = 0;
  Epoch served_background_ = 0;

  alignas(kContendedAlignment) std::atomic<bool> is_crowded_{false};
};

}  // namespace hostmoe::runtime
