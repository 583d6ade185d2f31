// What a capture records. Its branches run at once in a launch, each on a thread, as far as their dependencies allow.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "tests/cpu_backend/cuda/simulator/sequence.hpp"

struct CUgraphNode_st {
  hostmoe::simulator::Operation operation;
  int branch;                          // This is the captured stream's number.
  std::set<std::size_t> dependencies;  // These are the indexes of earlier nodes.
  CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
};

namespace hostmoe::simulator {

struct Recording {
  std::deque<CUgraphNode_st> nodes;
  int branches = 0;
  std::vector<std::shared_ptr<void>> possessions;  // These are its user objects and allocations.

  // Whether every node is one of these, or comes before one.
  [[nodiscard]] bool ends_in(std::set<std::size_t> reached) const {
    for (std::size_t index = nodes.size(); index-- > 0;) {
      if (!reached.contains(index)) return false;
      reached.insert(nodes[index].dependencies.begin(), nodes[index].dependencies.end());
    }
    return true;
  }

  void run() const {
    std::vector<Flag> done(nodes.size());
    const auto run_branch = [&](int branch) {
      for (std::size_t index = 0; index < nodes.size(); ++index) {
        if (nodes[index].branch != branch) continue;
        for (const std::size_t dependency : nodes[index].dependencies) done[dependency].wait(0);
        nodes[index].operation();
        done[index].store(1);
        if (branches > 1) done[index].notify_all();
      }
    };
    std::vector<std::jthread> others;
    for (int branch = 1; branch < branches; ++branch) others.emplace_back(run_branch, branch);
    run_branch(0);
  }

 private:
  using Flag = std::atomic<int>;  // Waiting on any other size goes through a table that all atomics share.
};

}  // namespace hostmoe::simulator

struct CUgraph_st {
  std::shared_ptr<hostmoe::simulator::Recording> recording = std::make_shared<hostmoe::simulator::Recording>();
};
