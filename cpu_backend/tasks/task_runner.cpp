#include "cpu_backend/tasks/task_runner.hpp"

#include "base/errors.hpp"

namespace hostmoe::tasks {
namespace {

// A task that runs while its worker holds a turn records this instead of the worker's index. Those who wait for it then
// ignore that worker's awaited_turn, which belongs to a task further down the stack.
constexpr int kWithinTurn = kNobody - 1;

// Shards are allocated whole, at 16 bytes a task.
constexpr std::int64_t kMostQueuedTasks = 1 << 24;

// The runner that the calling thread works for, if it has run a task.
thread_local TaskRunner* current_runner = nullptr;

struct TaskReservation final : runtime::Reservation {
  explicit TaskReservation(Task& reserved_for) : task(reserved_for) {}

  Task& task;
};

// A task that awaits another runs it on top of itself, so a long chain of them would overflow the stack.
void require_room_on_stack() {
  thread_local const std::uintptr_t limit = [] {
    pthread_attr_t attributes;
    void* lowest = nullptr;
    std::size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) throw std::bad_alloc();
    pthread_attr_getstack(&attributes, &lowest, &size);
    pthread_attr_destroy(&attributes);
    return reinterpret_cast<std::uintptr_t>(lowest) + size / 4;  // The last task gets a quarter of it.
  }();
  if (reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < limit) {
    throw Error(ErrorKind::out_of_memory,
                "too many tasks await one another for a worker's stack: await the earliest first");
  }
}

int shard_count(const BackendOptions& options, int workers) {
  check_range("queue_shards", options.queue_shards, 0, topology::kMaxThreads);
  const int shards = options.queue_shards == 0 ? workers : options.queue_shards;
  check_range("queue_capacity", options.queue_capacity, 1, kMostQueuedTasks / shards);
  return shards;
}

}  // namespace

TaskRunner::TaskRunner(runtime::WorkerPool& pool, int workers, const BackendOptions& options)
    : pool_(pool), workers_(workers), unordered_(shard_count(options, workers), options.queue_capacity, workers) {}

std::unique_ptr<Task> TaskRunner::make_task(std::unique_ptr<detail::Callable> callable, int near) {
  pool_.keep_from_spinning(near);
  return std::make_unique<Task>(std::move(callable), this, pool_.spin_for_task(near));
}

Task* TaskRunner::enqueue(std::unique_ptr<detail::Callable> callable) {
  const int near = place().stand_in.worker_on_this_core();
  std::unique_ptr<Task> task = make_task(std::move(callable), near);
  // A worker does not wait for room, since it may be the only thread that can make any.
  unordered_.push(*task, !pool_.is_own_thread());
  place().idle.wake_one(near);
  return task.release();
}

Task* TaskRunner::enqueue_in_order(std::unique_ptr<detail::Callable> callable) {
  std::unique_ptr<Task> task = make_task(std::move(callable), place().stand_in.worker_on_this_core());
  auto reservation = std::make_unique<TaskReservation>(*task);
  task->set_turn(pool_.reserve_turn(*reservation));
  (void)reservation.release();  // NOLINT(bugprone-unused-return-value): run_due_task deletes it
  return task.release();
}

bool TaskRunner::has_task() const { return jobs().has_due_reservation() || unordered_.has_task(); }

// It runs one task of each kind, so that neither kind can starve the other.
bool TaskRunner::run_some(int worker) {
  current_runner = this;
  const bool ran_in_order = run_due_task(worker, runtime::JobQueue::kUnbounded);
  const bool ran_unordered = unordered_.run_one(worker, [&](Task& task) {
    place().begin_task(worker);
    run_unless_begun(worker, task);
    task.release();
  });
  return ran_in_order || ran_unordered;
}

bool TaskRunner::run_due_task(int worker, Turn last) {
  const std::unique_ptr<TaskReservation> reservation(static_cast<TaskReservation*>(jobs().take_due_reservation(last)));
  if (!reservation) return false;
  place().begin_task(worker);
  workers_[worker].holds_turn = true;
  run_unless_begun(worker, reservation->task);
  reservation->task.release();
  workers_[worker].holds_turn = false;
  jobs().end_turn();
  return true;
}

void TaskRunner::run_unless_begun(int worker, Task& task) {
  if (task.try_run(holds_turn(worker) ? kWithinTurn : worker, cancels_all_.load()) && awaiting_tasks_.load() > 0)
    place().helpers.notify_all();
}

void TaskRunner::wait(Task& task) {
  if (task.done()) return;
  TaskRunner* runner = current_runner;
  if (!task.belongs_to(runner)) return task.wait();
  const int worker = runner->pool_.this_worker();
  if (task.turn() == kNoTurn) return runner->await_unordered(worker, task);
  runner->await_turn(worker, task.turn(), [&task] { return task.done(); });
}

void TaskRunner::await_job(int worker, const runtime::Job& job) {
  await_turn(worker, job.turn(), [&job] { return job.done(); });
}

void TaskRunner::await_turn(int worker, Turn turn, const std::function<bool()>& done) {
  if (holds_turn(worker)) throw invalid_argument("a task that runs in order cannot wait for what comes after it");
  announce_awaited(worker, turn);
  work_until(worker, turn, done);
  announce_awaited(worker, kNoTurn);  // A cancelled job is done before its turn has come.
}

// A worker that waits inside a task may be the only worker, so it runs every turn up to the one that it needs. It takes
// no other task, because that one might wait for the task beneath it on the stack.
void TaskRunner::work_until(int worker, Turn last_needed, const std::function<bool()>& done) {
  const auto errand = last_needed == kNoTurn ? runtime::Errand::await_task : runtime::Errand::await_turn;
  const auto has_news = [&] { return done() || jobs().has_due_reservation(last_needed); };
  while (!done()) {
    pool_.worker(worker).serve(errand, has_news);
    run_due_task(worker, last_needed);
  }
}

// The worker runs the task itself if nobody has begun it. Otherwise all workers could end up waiting for queued tasks.
void TaskRunner::await_unordered(int worker, Task& task) {
  if (task.worker() == kNobody) require_room_on_stack();
  unordered_.list(task.name());
  run_unless_begun(worker, task);
  unordered_.unlist(task.name());

  // Waiting for a task means waiting for the turn that the task waits for, so this worker announces that turn as its
  // own. If this worker holds a turn, the awaited turn comes after it, so the wait would never end.
  awaiting_tasks_.fetch_add(1);
  for (Turn known = kNoTurn; true;) {
    work_until(worker, kNoTurn, [&] { return task.done() || turn_holding_up(task) != known; });
    known = turn_holding_up(task);
    if (task.done() || (holds_turn(worker) && known != kNoTurn)) break;
    if (!holds_turn(worker)) announce_awaited(worker, known);
  }
  awaiting_tasks_.fetch_sub(1);
  if (!holds_turn(worker)) announce_awaited(worker, kNoTurn);
  if (!task.done())
    throw invalid_argument("a task that runs in order cannot wait for one whose layer call comes after it");
}

// The unfinished turn that a task is waiting for, or kNoTurn. The task must have begun.
Turn TaskRunner::turn_holding_up(const Task& task) const {
  if (task.worker() == kWithinTurn) return kNoTurn;
  const Turn turn = workers_[task.worker()].awaited_turn.load();
  return turn > jobs().finished() && !task.done() ? turn : kNoTurn;
}

void TaskRunner::announce_awaited(int worker, Turn turn) {
  workers_[worker].awaited_turn.store(turn);
  if (awaiting_tasks_.load() > 0) place().helpers.notify_all();
}

void TaskRunner::wait_for_all_but(std::size_t newest) {
  if (pool_.is_own_thread()) throw invalid_argument("a task cannot wait for its own queue: wait for futures instead");
  const TaskShards::Mark mark = unordered_.mark();
  const Turn accepted = jobs().accepted();
  if (accepted > newest) pool_.wait_for_turn(accepted - newest);
  SpinBudget budget(pool_.spin_for_task(place().stand_in.worker_on_this_core()));
  unordered_.wait_for(mark, budget);
}

void TaskRunner::finish() {
  const TaskShards::Mark& all = unordered_.close();
  jobs().close(runtime::JobQueue::Refuses::reservations);
  const Turn accepted = jobs().accepted();
  unordered_.wait_for(all, runtime::no_spin);
  place().onlookers.sleep([&] { return jobs().finished() >= accepted; });
}

}  // namespace hostmoe::tasks
