#include "cpu_backend/runtime/task_shards.hpp"

#include <unistd.h>

#include <algorithm>

namespace hostmoe::runtime {

TaskShards::TaskShards(int shards, int capacity, int workers) : takers_(workers) {
  for (int shard = 0; shard < shards; ++shard) lanes_.push_back(std::make_unique<Lane>(capacity));
  for (int worker = 0; worker < workers; ++worker) takers_[worker].lane = worker % shards;
}

// Threads that were started together have consecutive ids, and so take the shards in turn.
Shard& TaskShards::shard_of_this_thread() {
  thread_local const auto id = static_cast<std::size_t>(gettid());
  return lanes_[id % lanes_.size()]->shard;
}

bool TaskShards::has_task() const {
  return std::any_of(lanes_.begin(), lanes_.end(), [](const auto& lane) { return lane->shard.has_task(); });
}

TaskShards::Mark TaskShards::mark() const {
  Mark mark;
  for (const auto& lane : lanes_) mark.push_back(lane->shard.accepted());
  return mark;
}

void TaskShards::wait_for(const Mark& mark) {
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    const auto holds_earlier = [&](const Taker& taker) {
      const std::uint64_t name = taker.holds.load();
      return name % lanes_.size() == lane && name < name_of(lane, mark[lane]);
    };
    lanes_[lane]->progress.sleep([&] {
      return lanes_[lane]->shard.taken() >= mark[lane] && std::none_of(takers_.begin(), takers_.end(), holds_earlier);
    });
  }
}

void TaskShards::close() {
  for (const auto& lane : lanes_) lane->shard.close();
}

}  // namespace hostmoe::runtime
