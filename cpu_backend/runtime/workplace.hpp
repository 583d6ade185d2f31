// What the workers share with each other and with the threads that give them work, and whom each change wakes.
#pragma once

#include "cpu_backend/runtime/idle_work.hpp"
#include "cpu_backend/runtime/stand_in.hpp"
#include "cpu_backend/runtime/task_source.hpp"

namespace hostmoe::runtime {

struct Workplace final : JobQueue::Listener {
  enum class Stage { starting, running, stopping };

  Workplace(std::span<const topology::Seat> seats, TaskSource& task_source, Overtaking overtaking)
      : tasks(task_source),
        idle(static_cast<int>(seats.size())),
        trace(idle.count() + 1),
        foreground(seats, *this, trace),
        background(seats, *this, trace, std::move(overtaking)) {}

  // Whether an idle worker should sleep at once. Even 50 us of spinning after a call would keep the caller's threads
  // from waking on their cores.
  [[nodiscard]] bool yields_cores() const {
    return shares_cores.load() && foreground.unfinished() == 0 && !doorbell.expecting();
  }

  // A call is under way until its caller has left, since that needs a core too.
  [[nodiscard]] bool is_call_under_way() const { return foreground.is_running_job() || stand_in.caller_needs_core(); }

  void wake_for_tiles() {
    if (idle.any_asleep()) idle.wake_all(stand_in.worker_on_this_core(), stand_in.replaced());
  }

  // Whoever adds a task or a signal wakes nobody while some worker is looking for work. If that worker then turns to
  // something long, it calls this to wake another for whatever is left.
  void pass_on_need(int worker) {
    if (idle.any_asleep() && (tasks.has_task() || doorbell.unwatched())) idle.wake_one(worker);
  }

  // A task may take an hour, so a worker calls this first. A replaced worker counts as looking for work while it goes
  // to sleep, and beside a GPU's thread it then stays asleep, so waking one worker would not be enough there.
  void begin_task(int worker) {
    stand_in.note_task(worker, true);
    pass_on_need(worker);
    if (!stand_in.has_gpu_thread()) return;
    if (doorbell.unwatched()) wake_for_tiles();
    stand_in.recall_if_needed();
  }

  // A thread that has no time to watch the doorbell looks once, and wakes a worker to go on. The replaced one will not
  // do, since it may be on its way to sleep, and beside a GPU's thread nothing would recall it.
  void find_watcher() {
    if (!doorbell.unwatched()) return;
    doorbell.look();
    const int replaced = stand_in.replaced();
    if (doorbell.unwatched()) idle.wake_one(replaced != kNobody ? replaced : stand_in.worker_on_this_core());
  }

  void resume_those_aside() {
    stepped_aside.notify_all([this] { return !is_call_under_way(); });
  }

  // A caller runs no background tiles, so those need the replaced worker too.
  void tiles_published(bool in_background) override {
    if (in_background || !foreground.is_serving_crew()) wake_for_tiles();
    if (const int replaced = in_background ? stand_in.replaced() : kNobody; replaced != kNobody) idle.wake(replaced);
    helpers.notify_all();
  }

  void reservation_due() override {
    idle.wake_one(stand_in.worker_on_this_core());
    helpers.notify_all();
    resume_those_aside();
  }

  void job_done(bool in_background) override {
    helpers.notify_all();
    (in_background ? background_waiters : onlookers).notify_all();
    resume_those_aside();
  }

  TaskSource& tasks;
  IdleWork* idle_work = nullptr;  // It is set before the workers start, if there is any.
  std::atomic<Stage> stage{Stage::starting};
  std::atomic<bool> shares_cores{false};
  IdleWorkers idle;
  Trace trace;
  JobQueue foreground;
  JobQueue background;
  DoorbellWatch doorbell;
  StandIn stand_in{foreground, background, doorbell, idle};

  // Threads wait in several places, so that a change wakes only those whom it can concern.
  WaitPoint helpers;             // They run tiles while they wait: a caller at work, crews, and workers on an errand.
  WaitPoint onlookers;           // They only wait for a foreground job to end.
  WaitPoint background_waiters;  // They only wait for a background job to end.
  WaitPoint stepped_aside;       // They prepare background work, and wait until no call is under way.
};

}  // namespace hostmoe::runtime
