#include "cpu_backend/runtime/worker_pool.hpp"

#include "base/errors.hpp"

namespace hostmoe::runtime {
namespace {

thread_local const WorkerPool* own_pool = nullptr;
thread_local int own_index = kNobody;

}  // namespace

// The budgets depend on whether pinning worked, so every worker reports its start and then waits for the decision.
WorkerPool::WorkerPool(const topology::Topology& topology, const topology::Placement& placement,
                       const BackendOptions& options, TaskSource& tasks, IdleWork* idle_work)
    : place_(placement.seats, tasks, [this](int worker) { workers_[worker].give_way(); }),
      crew_seats_{std::deque<CrewSeats::Seat>(placement.seats.size())},
      while_waiting_(options.while_waiting),
      capacity_(options.queue_capacity) {
  place_.idle_work = idle_work;
  for (int index = 0; const topology::Seat& seat : placement.seats) {
    cpus_[seat.cpu].add(index);
    workers_.emplace_back(place_, cpus_[seat.cpu], index++);
  }
  std::vector<std::pair<std::error_code, std::exception_ptr>> errors(worker_count());
  std::atomic<int> started{0};
  const auto live = [&](int worker, const std::string& name) {
    pthread_setname_np(pthread_self(), name.c_str());
    own_pool = this;
    own_index = worker;
    try {
      errors[worker].first = topology.confine_this_thread(placement.seats[worker].affinity);
      if (options.on_worker_start) options.on_worker_start(worker);
    } catch (...) {
      errors[worker].second = std::current_exception();
    }
    if (started.fetch_add(1) + 1 == worker_count()) place_.onlookers.notify_all();
    // The constructor's variables may be gone from here on.
    place_.helpers.sleep([this] { return place_.stage.load() != Workplace::Stage::starting; });
    workers_[worker].serve(Errand::lifetime, [this] { return place_.stage.load() == Workplace::Stage::stopping; });
  };
  try {
    for (int worker = 0; worker < worker_count(); ++worker) {
      try {
        const SignalsBlocked blocked;
        threads_.emplace_back(live, worker, fmt::format("hostmoe-{}", worker));
      } catch (const std::system_error& error) {
        throw other_error("cannot start {} worker threads: {}", worker_count(), error.what());
      }
    }
    place_.onlookers.sleep([&] { return started.load() == worker_count(); });
    for (const auto& [pinning_error, thrown] : errors) {
      if (thrown) std::rethrow_exception(thrown);
      if (pinning_error) pinning_error_ = pinning_error;
    }
    const bool pinned = placement.pinned && !pinning_error_ && topology.is_this_machine();
    if (pinned) place_.stand_in.note_pinning(placement.seats);
    choose_budgets(options.spin_budget, pinned && placement.may_spin);
  } catch (...) {
    shut_down();
    throw;
  }
  std::size_t cpus = 0;
  for (const topology::Core& core : topology.cores()) cpus += core.cpus.size();
  fills_every_cpu_ = workers_.size() * options.ranks >= cpus;
  place_.stage.store(Workplace::Stage::running);
  place_.helpers.notify_all();
}

void WorkerPool::choose_budgets(const std::optional<std::chrono::microseconds>& asked, bool may_spin) {
  constexpr std::chrono::microseconds kLongest = std::chrono::hours(24);  // It must not overflow as nanoseconds.
  if (asked && asked->count() < 0)
    throw invalid_argument("spin_budget must be 0 or more, not {} microseconds", asked->count());
  if (asked) fixed_spin_ = std::min(*asked, kLongest);
  learns_spin_ = !asked && may_spin;
  crew_seats_.fixed_spin = fixed_spin_;
  crew_seats_.is_spinning_free = may_spin;
  if (!spins()) return;
  for (Worker& worker : workers_) worker.budget().choose(fixed_spin_);
  caller_budget_.choose(fixed_spin_);
  onlooker_budget_.choose(fixed_spin_);
}

void WorkerPool::shut_down() {
  if (place_.stage.load() == Workplace::Stage::stopping) return;
  const NoThreadCancel no_cancel;
  place_.tasks.finish();
  place_.foreground.close(JobQueue::Refuses::everything);
  place_.background.close(JobQueue::Refuses::everything);
  place_.onlookers.sleep([this] { return place_.foreground.unfinished() == 0; });
  place_.background_waiters.sleep([this] { return place_.background.unfinished() == 0; });
  place_.stage.store(Workplace::Stage::stopping);
  place_.helpers.notify_all();
  place_.idle.wake_all(kNobody);
  for (std::thread& thread : threads_) thread.join();
  place_.doorbell.close();  // A caller that is leaving may still be looking at the doorbell.
}

int WorkerPool::this_worker() const { return own_pool == this ? own_index : kNobody; }

// A thread that is not a worker, for as long as it waits for a foreground job. If it can, it replaces the worker on its
// core and runs that worker's tiles. Otherwise it only looks on. The leader of a crew does neither.
class WorkerPool::WaitingCaller {
 public:
  explicit WaitingCaller(WorkerPool& pool, bool may_work = true)
      : pool_(pool),
        place_(pool.place_),
        is_at_work_(may_work && crew_ == nullptr && place_.stand_in.begin_work(near_)) {}

  ~WaitingCaller() {
    if (is_at_work_) {
      place_.find_watcher();  // Blocking calls that follow each other could otherwise keep a stream waiting for ever.
      place_.stand_in.end_work();
      place_.helpers.notify_all();  // A background tile may be waiting there to go on.
      place_.resume_those_aside();
    }
    place_.stand_in.recall_if_needed();
  }

  [[nodiscard]] bool leads_crew() const { return crew_ != nullptr; }

  template <class Condition>
  void stay_until(Condition holds, Deadline deadline = {}) {
    if (crew_ != nullptr) return crew_->lead_until(holds, deadline);
    if (!is_at_work_) {
      place_.stand_in.recall_if_needed();
      // On a worker's core, spinning would only hold that worker up.
      return place_.onlookers.wait(near_ == kNobody ? pool_.onlooker_budget_ : no_spin, holds, deadline);
    }
    const auto is_over = [&] { return holds() || has_passed(deadline); };
    const auto must_stop = [&](bool /*has_run_tile*/) { return is_over(); };
    while (!is_over()) {
      const auto served = place_.foreground.work({near_, pool_.max_threads() - 1}, pool_.caller_budget_, must_stop);
      // While the replaced worker is awake it needs this core, perhaps to finish a tile, so the caller must not spin.
      const bool alone = place_.idle.asleep(near_);
      const auto has_news = [&] {
        return holds() || place_.foreground.epoch() != served || (alone && !place_.idle.asleep(near_));
      };
      place_.helpers.wait(alone ? pool_.caller_budget_ : no_spin, has_news, deadline);
    }
  }

 private:
  NoThreadCancel no_cancel_;
  WorkerPool& pool_;
  Workplace& place_;
  Crew* crew_ = Crew::led_here(place_);
  int near_ = place_.stand_in.worker_on_this_core();
  bool is_at_work_;
};

// The program's `while_waiting` may block, so the caller holds no worker's place meanwhile. In between it works on its
// own job, even if a tile makes it late, but on no other.
void WorkerPool::run(Job& job) {
  const auto is_done = [&job] { return job.done(); };
  const int worker = this_worker();
  if (worker == kNobody && !job.is_background()) {
    WaitingCaller caller(*this);  // It comes first, so that the job does not wake the worker which it replaces.
    place_.foreground.push(job, caller.leads_crew() ? JobQueue::Push::for_crew : JobQueue::Push::plain);
    caller.stay_until(is_done, next_interruption(job));
  } else if (!job.is_background() && place_.tasks.holds_turn(worker)) {
    place_.foreground.push_within_turn(job);
    workers_[worker].serve(Errand::await_turn, is_done);
  } else {
    post(job);
    wait(job, next_interruption(job));
  }
  while (!is_done()) {
    const NoThreadCancel no_cancel;
    try {
      while_waiting_();
    } catch (...) {
      cancel(job);
      wait(job);
      throw;
    }
    const bool is_running = !job.is_background() && !place_.foreground.holds_back(job);
    is_running ? WaitingCaller(*this).stay_until(is_done, next_interruption(job)) : wait(job, next_interruption(job));
  }
}

// A short job that has begun is not interrupted, which spares a single token the clock and the timers.
Deadline WorkerPool::next_interruption(const Job& job) const {
  constexpr std::chrono::milliseconds kBetweenInterruptions{50};  // A person takes this for at once.
  if (!while_waiting_ || is_own_thread()) return std::nullopt;
  const bool is_running = !job.is_background() && !place_.foreground.holds_back(job);
  return is_running && job.longest_tile() < kBetweenInterruptions ? Deadline() : Clock::now() + kBetweenInterruptions;
}

void WorkerPool::submit(Job& job) {
  if (is_own_thread() && place_.tasks.holds_turn(this_worker()) && !job.is_background()) return run(job);
  push_when_there_is_room(job);
}

// A worker does not wait for room, since it may be the only thread that can make any.
Turn WorkerPool::push_when_there_is_room(Job& job) {
  JobQueue& queue = queue_of(job);
  const std::uint64_t ticket = queue.take_ticket();
  const auto has_room = [&] { return queue.has_room_for(ticket, capacity_); };
  if (!is_own_thread() && !has_room())
    job.is_background() ? place_.background_waiters.sleep(has_room) : WaitingCaller(*this).stay_until(has_room);
  const Turn turn = queue.push(job, JobQueue::Push::with_ticket);
  place_.stand_in.recall_if_needed();
  return turn;
}

void WorkerPool::post(Job& job) {
  queue_of(job).push(job);
  place_.stand_in.recall_if_needed();
}

void WorkerPool::wait(const Job& job, Deadline deadline) {
  const auto is_done = [&job] { return job.done(); };
  if (is_done()) return;
  if (const int worker = this_worker(); worker != kNobody) {
    return job.is_background() ? workers_[worker].serve(Errand::await_background, is_done, deadline)
                               : place_.tasks.await_job(worker, job);
  }
  // Only workers run background tiles, so that a caller is never in the middle of one when its own job is done.
  if (job.is_background()) return place_.background_waiters.sleep(is_done, deadline);
  if (!deadline) return WaitingCaller(*this).stay_until(is_done);

  // A tile cannot be left half done, so the caller begins none that could outlast the deadline. Until the job's turn
  // has come, the tiles are those of other jobs, and may be of any length.
  const nanoseconds tile = job.longest_tile();
  if (!place_.foreground.holds_back(job) && tile < *deadline - Clock::now())
    WaitingCaller(*this).stay_until(is_done, *deadline - tile);
  if (!is_done()) WaitingCaller(*this, false).stay_until(is_done, deadline);
}

void WorkerPool::wait_for_turn(Turn turn) {
  const auto is_done = [&] { return place_.foreground.finished() >= turn; };
  if (!is_done()) WaitingCaller(*this).stay_until(is_done);
}

// The thread that will make the next call may be waiting for this CPU, and cannot say so. While calls keep coming, this
// thread therefore naps often, which also lets Linux move it to a free core. On a core without a worker, a long nap
// means that the program's own thread is spinning there, so the next nap is put off for as long.
void WorkerPool::step_aside() {
  constexpr nanoseconds kNextCallExpectedFor = std::chrono::milliseconds(50);
  constexpr nanoseconds kBetweenNaps = std::chrono::microseconds(50);  // A nap lasts about as long.
  thread_local BackgroundShare share;
  thread_local Clock::time_point next_nap;
  if (is_own_thread()) return;
  place_.doorbell.look();  // This thread may have taken the watcher's core.
  const Clock::time_point now = Clock::now();
  const bool naps =
      now >= next_nap && (now < place_.foreground.last_start() + kNextCallExpectedFor || place_.doorbell.expecting());
  if (!naps && !place_.is_call_under_way()) return;
  const NoPreemptingOnWaking polite;  // A caller that wakes this thread has yet to return.
  if (naps) {
    const bool is_beside_worker = place_.stand_in.worker_on_this_core() != kNobody;
    WaitPoint().sleep([this] { return place_.is_call_under_way(); }, now + kShortestNap);
    next_nap = Clock::now() + (is_beside_worker ? kBetweenNaps : Clock::now() - now);
  }
  share.give_way(
      [this](Deadline end) { place_.stepped_aside.sleep([this] { return !place_.is_call_under_way(); }, end); });
}

// One worker would be enough to watch, but all should be awake when the signal comes. A watcher that naps may have
// been replaced meanwhile, and nobody else can watch until it has woken.
void WorkerPool::expect(Doorbell& doorbell, int signals) {
  place_.doorbell.expect(doorbell, signals);
  place_.stand_in.restore_gpu_thread();  // A graph's replay does not pass through leave_core_to_this_thread.
  const int watcher = place_.doorbell.watcher();
  if (watcher == kNobody ? place_.doorbell.expecting() : place_.idle.wake(watcher)) place_.wake_for_tiles();
  place_.stand_in.recall_if_needed();
}

void WorkerPool::leave_core_to_this_thread() {
  constexpr int kFewestWorkers = 3;  // Of two, one that gets half of its CPU is still worth having.
  const int near = place_.stand_in.worker_on_this_core();
  if (!fills_every_cpu_ || worker_count() < kFewestWorkers || near == kNobody || is_own_thread()) return;
  if (place_.stand_in.note_gpu_thread(near)) const WaitingCaller for_a_moment(*this);
}

}  // namespace hostmoe::runtime
