#pragma once

#include <cstdio>
#include <cstdlib>

namespace hostmoe::simulator {

// Where a real driver would hang, corrupt memory or only sometimes complain, the simulated one aborts.
inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "simulated CUDA driver: %s\n", rule);
  std::abort();
}

}  // namespace hostmoe::simulator
