// The two ways in which a stream tells the CPU that a round is staged, and then waits for it.
#pragma once

#include "cpu_backend/cuda/driver.hpp"
#include "cpu_backend/cuda/staging.hpp"
#include "hostmoe/stream.hpp"

namespace hostmoe::cuda {

struct Signalling {
  Handoff kind;
  bool needs_watcher;  // Its signals wake nobody, so each must be announced to the workers.
  void (*enqueue_signal)(Driver& driver, Handle stream, const Request& request);
  void (*enqueue_wait)(Driver& driver, Handle stream, StagingArea& area);
};

// Tries memory operations on the current context, unless host functions are asked for. No attribute tells reliably
// whether they work. Throws Error if they are asked for and do not.
const Signalling& choose_signalling(Driver& driver, Driver::Kernel kernel, Handoff wanted);

}  // namespace hostmoe::cuda
