// The staging areas whose flags the doorbell's watcher polls: those with a round that is announced and has not started.
// Its work therefore does not depend on how many other areas there are. Nothing here takes a lock or calls CUDA.
#pragma once

#include <atomic>

#include "cpu_backend/cuda/staging.hpp"
#include "cpu_backend/runtime/doorbell.hpp"

namespace hostmoe::cuda {

class WatchList final : public runtime::Doorbell {
 public:
  explicit WatchList(moe::Engine& engine) : engine_(engine) {}

  // Any thread may announce a round, while the engine runs. The round's flag may be up already.
  void announce(StagingArea& area);

  // Has the pool watch for so many rounds that were just announced.
  void wake_watcher(int rounds) { engine_.pool().expect(*this, rounds); }

  int answer() noexcept override;

 private:
  moe::Engine& engine_;

  // An area is in one of these lists exactly while its count of announced rounds is above 0. Whoever raises the count
  // from 0 adds it to the first. The thread that answers the doorbell moves it to the second, which no other touches.
  std::atomic<StagingArea*> arrivals_{nullptr};
  StagingArea* watched_ = nullptr;
};

}  // namespace hostmoe::cuda
