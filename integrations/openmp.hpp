// Makes a call inside a parallel region of a runtime's OpenMP threads. See team_call.hpp for why.
#pragma once

#include <functional>

#include "hostmoe/backend.hpp"

namespace hostmoe::integrations {

// One OpenMP runtime, or none. A process may hold several, so a pragma might bind to the wrong one.
class OpenMp {
 public:
  OpenMp() = default;

  // The runtime that a handle from dlopen reaches, if any.
  explicit OpenMp(void* library);

  [[nodiscard]] bool found() const { return parallel_ != nullptr && team_size_ != nullptr; }

  // Runs `work` on this thread. Its team computes the calls if it is nearly as large as `replaceable_workers` and that
  // is not 0, and otherwise sleeps. On the first thread of a forked child it only runs `work`, since the team may be
  // gone.
  void run(const Backend& backend, int replaceable_workers, const std::function<void()>& work) const;

 private:
  void (*parallel_)(void (*body)(void*), void* argument, unsigned threads, unsigned flags) = nullptr;
  int (*team_size_)() = nullptr;
};

}  // namespace hostmoe::integrations
