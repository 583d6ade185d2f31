// After each of a runtime's parallel regions, its OpenMP threads spin for milliseconds on the cores that our workers
// need.
#pragma once

#include <functional>

namespace hostmoe::integrations {

// One OpenMP runtime, or none. A process may hold several, so a pragma might bind to the wrong one.
class OpenMp {
 public:
  OpenMp() = default;

  // The runtime that a handle from dlopen reaches, if any.
  explicit OpenMp(void* library);

  [[nodiscard]] bool found() const { return parallel_ != nullptr; }

  // Runs `work` on this thread while the rest of its team sleeps. `threads` is the team's usual size, or 0 for the
  // runtime's default. On the first thread of a forked child it only runs `work`, since the team may be gone.
  void run_while_team_sleeps(int threads, const std::function<void()>& work) const;

 private:
  void (*parallel_)(void (*body)(void*), void* argument, unsigned threads, unsigned flags) = nullptr;
};

}  // namespace hostmoe::integrations
