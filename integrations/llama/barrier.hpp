// Stands in for ggml_barrier, at which ggml's threads meet after each node, in the graphs that have our nodes.
//
// ggml's own waits only spin, for milliseconds. Beside a busy process, Linux often puts two of its threads on one core,
// and each of a token's thousand barriers then costs a time slice. Ours offers the core to the thread that it waits
// for.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "cpu_backend/runtime/wait_point.hpp"

namespace hostmoe::llama {

// Whether the environment says how OpenMP's threads are to wait.
bool has_user_chosen_waiting();

// It serves one graph.
class GraphBarrier {
 public:
  // Whether ggml_barrier is known to be a plain meeting of all threads, and the user has not said how they should wait.
  static bool may_replace_ggmls();

  // Each of the graph's threads calls this in the first node. From then on, `meet` finds this barrier on that thread.
  static void adopt(std::shared_ptr<GraphBarrier> barrier, int threads);

  // Returns false at once if the calling thread is not in such a graph. `pool` is ggml's, and tells its graphs apart.
  static bool meet(const void* pool);

  void end_graph() { has_ended_.store(true); }

 private:
  void arrive_and_wait(int threads, int& last_cpu);

  alignas(runtime::kContendedAlignment) std::atomic<int> arrived_ = 0;
  alignas(runtime::kContendedAlignment) std::atomic<unsigned> round_ = 0;
  std::atomic<bool> has_ended_ = false;
  runtime::WaitPoint point_;

  // How many threads were on each CPU at their last barrier. It is only a hint, so CPUs may share an entry.
  std::array<std::atomic<std::uint8_t>, 1024> threads_on_cpu_{};
};

}  // namespace hostmoe::llama
