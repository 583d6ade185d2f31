#pragma once

#include <chrono>
#include <thread>

namespace hostmoe::test {

// For what another thread does a little later. The limit is only there to end a test that fails.
template <class Condition>
bool eventually(Condition holds) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace hostmoe::test
