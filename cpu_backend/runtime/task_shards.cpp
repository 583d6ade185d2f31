#include "cpu_backend/runtime/task_shards.hpp"

#include <unistd.h>

#include <algorithm>

namespace hostmoe::runtime {

TaskShards::TaskShards(int shards, int capacity, int workers) : takers_(workers) {
  for (int shard = 0; shard < shards; ++shard) lanes_.push_back(std::make_unique<Lane>(capacity));
  for (int worker = 0; worker < workers; ++worker) takers_[worker].source = worker % shards;
}

void TaskShards::push(Task& task, bool may_wait) {
  // Threads that were started together have consecutive ids, and so take the shards in turn.
  thread_local const auto id = static_cast<std::size_t>(gettid());
  const std::size_t source = id % lanes_.size();
  Shard& shard = lanes_[source]->shard;
  while (true) {
    const Shard::Push outcome =
        shard.try_push(task, [&](Shard::Number number) { task.set_name(name_of(source, number)); });
    if (outcome == Shard::Push::accepted) return;
    if (outcome == Shard::Push::closed) throw_shut_down();
    if (!may_wait) return push_overflow(task);
    shard.wait_for_room();
  }
}

void TaskShards::push_overflow(Task& task) {
  const std::lock_guard lock(mutex_);
  if (closed_) throw_shut_down();
  task.set_name(name_of(lanes_.size(), overflowed_++));
  std::multiset<TaskName> entry = {task.name()};  // made first, so that running out of memory changes nothing
  overflow_.push_back(&task);
  listed_.merge(entry);
  has_overflow_.store(true);
}

Task* TaskShards::pop_shard(Taker& taker) {
  bool announced = false;
  Task* task = lanes_[taker.source]->shard.try_pop([&](Shard::Number number) {
    if (std::exchange(announced, true)) let_go(taker);
    taker.holds.store(name_of(taker.source, number));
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

// A waiter sleeps through the tasks that cannot be its last.
void TaskShards::let_go(Taker& taker) {
  Lane& lane = *lanes_[taker.source];
  taker.holds.store(kNothing);
  if (const Shard::Number awaited = lane.awaited.load(); awaited == kNothing || lane.shard.taken() < awaited) return;
  lane.awaited.store(kNothing);
  lane.progress.notify_all();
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
         std::any_of(lanes_.begin(), lanes_.end(), [](const auto& lane) { return lane->shard.has_task(); });
}

TaskShards::Mark TaskShards::mark() {
  Mark mark;
  for (const auto& lane : lanes_) mark.push_back(lane->shard.accepted());
  const std::lock_guard lock(mutex_);
  mark.push_back(overflowed_);
  return mark;
}

void TaskShards::wait_for(const Mark& mark, SpinBudget& budget) {
  for (std::size_t source = 0; source < lanes_.size(); ++source) {
    Lane& lane = *lanes_[source];
    const auto holds_earlier = [&](const Taker& taker) {
      const TaskName name = taker.holds.load();
      return name % sources() == source && is_before(mark, name);
    };
    lane.progress.wait(budget, [&] {
      for (Shard::Number awaited = lane.awaited.load(); mark[source] < awaited;) {
        if (lane.awaited.compare_exchange_weak(awaited, mark[source])) break;
      }
      return lane.shard.taken() >= mark[source] && std::none_of(takers_.begin(), takers_.end(), holds_earlier);
    });
  }
  unlisted_.sleep([&] {
    const std::lock_guard lock(mutex_);
    return std::none_of(listed_.begin(), listed_.end(), [&](TaskName name) { return is_before(mark, name); });
  });
}

void TaskShards::close() {
  for (const auto& lane : lanes_) lane->shard.close();
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

}  // namespace hostmoe::runtime
