// Work for a WorkerPool that records what was done to it.
#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "cpu_backend/runtime/worker_pool.hpp"
#include "tests/support/common.hpp"

namespace hostmoe::test {

using runtime::Phase;
using runtime::TileId;

// Counts with plain integers, so that ThreadSanitizer also checks the ordering between phases and jobs.
class CountingJob final : public runtime::Job {
 public:
  CountingJob(int phases, Phase each, bool background = false) : Job(background), phases_(phases), each_(each) {}

  std::function<void(TileId)> on_tile;
  int complete_phases = 0;  // those in which every tile ran exactly once

 private:
  bool next_phase(Phase& phase) override {
    if (begun_ > 0 && std::ranges::all_of(times_, [](int times) { return times == 1; })) ++complete_phases;
    times_.assign(each_.tiles(), 0);
    phase = each_;
    return begun_++ < phases_;
  }

  void run_tile(TileId tile) override {
    ++times_.at(tile.index);
    if (on_tile) on_tile(tile);
  }

  int phases_;
  Phase each_;
  int begun_ = 0;
  std::vector<int> times_;
};

// Like a GPU's, its signal notifies nobody.
class Bell final : public runtime::Doorbell {
 public:
  std::atomic<bool> is_ringing{false};
  std::atomic<int> looks{0};

  void ring_until_answered() {
    for (is_ringing = true; is_ringing.load();) std::this_thread::yield();
  }

 private:
  int answer() noexcept override {
    ++looks;
    return is_ringing.exchange(false) ? 1 : 0;
  }
};

}  // namespace hostmoe::test
