#include "cpu_backend/runtime/idle_workers.hpp"

#include <algorithm>

namespace hostmoe::runtime {

bool WorkerSet::empty() const {
  return std::all_of(words_.begin(), words_.end(), [](const Word& word) { return word.bits.load() == 0; });
}

bool WorkerSet::insert_all(const WorkerSet& others, int except) {
  bool inserted = false;
  for (int word = 0; word < static_cast<int>(words_.size()); ++word) {
    std::uint64_t bits = others.words_[word].bits.load();
    if (except != kNobody && except / kBits == word) bits &= ~bit(except);
    if (bits == 0) continue;
    words_[word].bits.fetch_or(bits);
    inserted = true;
  }
  return inserted;
}

bool IdleWorkers::wake(int worker) {
  if (!asleep_.erase(worker)) return false;
  beds_[worker].point.notify_all();
  return true;
}

// The tree of wake-ups is not fixed: each thread takes the next sleepers that are still owed one. So a worker that is
// slow to wake holds up nobody else.
void IdleWorkers::relay(int near) {
  constexpr int kFanOut = 2;
  int woken = 0;
  for (int step = 1; step <= count() && woken < kFanOut; ++step) {
    const int worker = (near + step) % count();
    if (owed_.erase(worker) && wake(worker)) ++woken;
  }
}

void IdleWorkers::wake_one(int near) {
  if (!any_asleep()) return;
  for (int worker = 0; worker < count(); ++worker) {
    if (worker != near && awake_and_looking(worker)) return;
  }
  for (int step = 1; step <= count(); ++step) {
    if (wake((near + step) % count())) return;
  }
}

}  // namespace hostmoe::runtime
