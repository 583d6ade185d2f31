// Counts futex system calls without privileges, and without the switch to a tracer that would change their number.
#pragma once

#include <functional>
#include <optional>

namespace hostmoe::bench {

// Starts counting for all threads, and for good. From then on no thread may start or end: the C library blocks signals
// around both.
using StartCounting = std::function<void()>;

// Ends the experiment, and takes how many things it has done.
using Finish = std::function<void(double units)>;

// Runs the experiment in a child process, and returns its futex calls for each unit. Empty if the kernel has no seccomp
// filters. This process must have no other thread.
std::optional<double> count_futex_calls(const std::function<void(const StartCounting&, const Finish&)>& experiment);

}  // namespace hostmoe::bench
