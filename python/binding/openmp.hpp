// After each of PyTorch's operators, its OpenMP threads spin for milliseconds on the cores that our workers need.
#pragma once

#include <functional>

namespace hostmoe::python {

// Runs `work` on this thread while the rest of its OpenMP team sleeps. It concerns the runtime in the process's global
// scope, where PyTorch puts its own; without one, it just runs `work`.
void run_while_openmp_sleeps(const std::function<void()>& work);

}  // namespace hostmoe::python
