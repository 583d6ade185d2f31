// Takes the experts' nodes out of the graphs that ggml's CPU backend is given.
//
// Beside a GPU, the scheduler sends large batches to it, pins buffers and overlaps copies only for the CPU backend
// itself. A device of our own would lose those, or have to imitate their rules. So the experts stay where stock puts
// them and are scheduled as in stock, and the plug-in wraps the functions through which llama.cpp reaches that backend.
#pragma once

#include <memory>

#include "integrations/llama/ggml.hpp"
#include "integrations/llama/runner.hpp"

namespace hostmoe::llama {

// It affects the CPU backends that are made afterwards, and does nothing if ggml has no CPU device yet.
void hook_cpu_device(ggml_backend_dev_t our_device);

// For a backend of our own device. Throws Error if ggml has no CPU backend.
std::unique_ptr<Runner> make_runner_with_own_cpu();

}  // namespace hostmoe::llama
