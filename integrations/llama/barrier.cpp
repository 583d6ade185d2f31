#include "integrations/llama/barrier.hpp"

#include <sched.h>

#include <string_view>

#include "integrations/llama/ggml.hpp"
#include "settings/environment.hpp"

namespace hostmoe::llama {
namespace {

// A program may compute a graph while it exits, after this thread's variables have been destroyed.
thread_local bool is_exiting = false;

// ggml may return from a graph while some threads are still leaving its last barrier, so each owns a share of it.
struct Adopted {
  std::shared_ptr<GraphBarrier> barrier;
  int threads = 0;
  const void* pool = nullptr;
  int cpu = -1;
};
thread_local struct Own {
  Adopted adopted;
  ~Own() { is_exiting = true; }
} own_state;

}  // namespace

bool has_user_chosen_waiting() {
  static const bool has = settings::read_foreign("OMP_WAIT_POLICY") || settings::read_foreign("GOMP_SPINCOUNT");
  return has;
}

// ggml_barrier is exported but is not public, and no trial can show what it means. So later major versions keep theirs.
bool GraphBarrier::may_replace_ggmls() {
  static const bool may = [] {
    const std::string_view version = ggml.version() != nullptr ? ggml.version() : "";  // Ollama's has none.
    return (version.starts_with("0.") || version.starts_with("1.")) && !has_user_chosen_waiting();
  }();
  return may && !is_exiting;
}

void GraphBarrier::adopt(std::shared_ptr<GraphBarrier> barrier, int threads) {
  own_state.adopted = {std::move(barrier), threads};
}

// A graph ends only after all its threads have come to its last barrier, so they all get the same answer.
bool GraphBarrier::meet(const void* pool) {
  if (is_exiting) return false;
  Adopted& own = own_state.adopted;
  if (!own.barrier || own.barrier->has_ended_.load()) return false;
  if (own.pool == nullptr) own.pool = pool;
  if (own.pool != pool) return false;
  own.barrier->arrive_and_wait(own.threads, own.cpu);
  return true;
}

void GraphBarrier::arrive_and_wait(int threads, int& last_cpu) {
  const int cpu = static_cast<int>(static_cast<unsigned>(sched_getcpu()) % threads_on_cpu_.size());
  if (const int left = std::exchange(last_cpu, cpu); left != cpu) {
    ++threads_on_cpu_[cpu];
    if (left >= 0) --threads_on_cpu_[left];
  }
  const unsigned round = round_.load();
  if (arrived_.fetch_add(1) + 1 < threads)
    return point_.wait_for_peers([&] { return round_.load() != round; }, {}, threads_on_cpu_[cpu].load() > 1);
  arrived_.store(0, std::memory_order_relaxed);
  round_.store(round + 1);
  point_.notify_all();
}

}  // namespace hostmoe::llama
