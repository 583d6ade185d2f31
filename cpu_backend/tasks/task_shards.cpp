#include "cpu_backend/tasks/task_shards.hpp"

#include <unistd.h>

#include <algorithm>

namespace hostmoe::tasks {

TaskShards::TaskShards(int shards, int capacity, int workers) : takers_(workers), last_mark_(shards + 1) {
  for (int shard = 0; shard < shards; ++shard) shards_.push_back(std::make_unique<AwaitableShard>(capacity));
  for (int worker = 0; worker < workers; ++worker) takers_[worker].shard_index = worker % shards;
}

void TaskShards::push(Task& task, bool may_wait) {
  // Threads that were started together have consecutive ids, and so take the shards in turn.
  thread_local const auto id = static_cast<std::size_t>(gettid());
  const std::size_t shard_index = id % shards_.size();
  Shard& shard = shards_[shard_index]->shard;
  while (true) {
    const Shard::Push outcome =
        shard.try_push(task, [&](Shard::Number number) { task.set_name(name_of(shard_index, number)); });
    if (outcome == Shard::Push::accepted) return;
    if (outcome == Shard::Push::closed) runtime::throw_shut_down();
    if (!may_wait) return push_overflow(task);
    shard.wait_for_room();
  }
}

void TaskShards::push_overflow(Task& task) {
  const std::lock_guard lock(mutex_);
  if (closed_) runtime::throw_shut_down();
  task.set_name(name_of(shards_.size(), overflowed_++));
  // The list's entry is allocated first, so that running out of memory changes nothing.
  std::multiset<TaskName> entry = {task.name()};
  overflow_.push_back(&task);
  listed_.merge(entry);
  has_overflow_.store(true);
}

Task* TaskShards::pop_shard(Taker& taker) {
  bool announced = false;
  Task* task = shards_[taker.shard_index]->shard.try_pop([&](Shard::Number number) {
    if (std::exchange(announced, true)) let_go(taker);
    taker.holds.store(name_of(taker.shard_index, number));
  });
  if (task == nullptr && announced) let_go(taker);
  return task;
}

Task* TaskShards::pop_overflow() {
  if (!has_overflow_.load()) return nullptr;
  const std::lock_guard lock(mutex_);
  if (overflow_.empty()) return nullptr;
  Task* task = overflow_.front();
  overflow_.pop_front();
  has_overflow_.store(!overflow_.empty());
  return task;
}

// Says that the worker has finished its task. Waiters are woken only if that may have been the last one they wait for.
void TaskShards::let_go(Taker& taker) {
  AwaitableShard& entry = *shards_[taker.shard_index];
  taker.holds.store(kNothing);
  if (const Shard::Number awaited = entry.awaited.load(); awaited == kNothing || entry.shard.taken() < awaited) return;
  entry.awaited.store(kNothing);
  entry.progress.notify_all();
}

void TaskShards::list(TaskName name) {
  const std::lock_guard lock(mutex_);
  listed_.insert(name);
}

void TaskShards::unlist(TaskName name) {
  {
    const std::lock_guard lock(mutex_);
    listed_.erase(listed_.find(name));
  }
  unlisted_.notify_all();
}

bool TaskShards::has_task() const {
  return has_overflow_.load() ||
         std::any_of(shards_.begin(), shards_.end(), [](const auto& entry) { return entry->shard.has_task(); });
}

TaskShards::Mark TaskShards::mark() {
  Mark mark(index_count());
  fill(mark);
  return mark;
}

void TaskShards::fill(Mark& mark) {
  std::ranges::transform(shards_, mark.begin(), [](const auto& entry) { return entry->shard.accepted(); });
  const std::lock_guard lock(mutex_);
  mark.back() = overflowed_;
}

void TaskShards::wait_for(const Mark& mark, SpinBudget& budget) {
  for (std::size_t shard_index = 0; shard_index < shards_.size(); ++shard_index) {
    AwaitableShard& entry = *shards_[shard_index];
    const auto holds_earlier = [&](const Taker& taker) {
      const TaskName name = taker.holds.load();
      return name % index_count() == shard_index && is_before(mark, name);
    };
    entry.progress.wait(budget, [&] {
      for (Shard::Number awaited = entry.awaited.load(); mark[shard_index] < awaited;) {
        if (entry.awaited.compare_exchange_weak(awaited, mark[shard_index])) break;
      }
      return entry.shard.taken() >= mark[shard_index] && std::none_of(takers_.begin(), takers_.end(), holds_earlier);
    });
  }
  unlisted_.sleep([&] {
    const std::lock_guard lock(mutex_);
    return std::none_of(listed_.begin(), listed_.end(), [&](TaskName name) { return is_before(mark, name); });
  });
}

const TaskShards::Mark& TaskShards::close() {
  for (const auto& entry : shards_) entry->shard.close();
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  fill(last_mark_);
  return last_mark_;
}

}  // namespace hostmoe::tasks
