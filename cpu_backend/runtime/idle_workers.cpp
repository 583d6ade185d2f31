#include "cpu_backend/runtime/idle_workers.hpp"

#include <algorithm>

namespace hostmoe::runtime {

bool WorkerSet::empty() const {
  return std::all_of(words_.begin(), words_.end(), [](const Word& word) { return word.bits.load() == 0; });
}

bool WorkerSet::insert_block(const WorkerSet& others, int first, int size, int except) {
  const int word = first / kBits;
  std::uint64_t bits = others.words_[word].bits.load() & (~std::uint64_t{0} >> (kBits - size) << first % kBits);
  if (except != kNobody && except / kBits == word) bits &= ~bit(except);
  return bits != 0 && (words_[word].bits.fetch_or(bits) & bits) != bits;
}

IdleWorkers::IdleWorkers(int workers) : beds_(workers), asleep_(workers), owed_(workers) {
  while (block_size_ * block_size_ < workers) block_size_ *= 2;
}

bool IdleWorkers::wake(int worker) {
  if (!asleep_.erase(worker)) return false;
  beds_[worker].point.notify_all();
  return true;
}

// A block whose sleepers were all owed a wake-up already is left alone, since its relay is still under way. The waker
// does the relay for its own block itself, after the others have been started.
void IdleWorkers::wake_all(int near, int except) {
  bool owes_own_block = false;
  for (int first = 0; first < count(); first += block_size_) {
    if (!owed_.insert_block(asleep_, first, block_size_, except)) continue;
    if (near >= first && near < first + block_size_) {
      owes_own_block = true;
      continue;
    }
    for (int worker = first; worker < first + block_size_ && !wake_if_owed(worker);) ++worker;
  }
  if (owes_own_block) relay(near);
}

void IdleWorkers::count_naps(Counters& counters) const {
  for (const Bed& bed : beds_) {
    const std::uint64_t naps = bed.naps.load(std::memory_order_relaxed);
    counters.sleeps += (naps + 1) / 2;
    counters.wake_ups += naps / 2;
  }
}

void IdleWorkers::relay(int worker) {
  const int first = worker / block_size_ * block_size_;
  for (int step = 1; step <= block_size_; ++step) wake_if_owed(first + (worker + step) % block_size_);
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
