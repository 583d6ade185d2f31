// What the llama.cpp plug-in needs of a backend beyond the public classes.
#pragma once

#include "cpu_backend/moe/layout/plan.hpp"
#include "hostmoe/backend.hpp"

namespace hostmoe::detail {

// Backend::pack, with a name for the counters and the trace.
Matrices pack_named(Backend& backend, const std::string& name, const Projection& projection, int count, int outputs,
                    int inputs, const LayerOptions& options);

// Keeps the packed copy out of swap, as mlock does. Throws Error if the system refuses.
void lock_in_memory(const Matrices& matrices);

// The plug-in plans the layouts itself, because it knows who else reads each tensor. The backend must outlive the
// result.
moe::LayoutAdvice layout_advice_of(const Backend& backend);

// It is false if looking ahead is turned off, or if the workers never spin.
bool may_look_ahead(const Backend& backend);

// Whether it may, and has not found that it gains nothing at present.
bool is_looking_ahead(const Backend& backend);

// How many workers are not on efficiency cores.
int fast_workers(const Backend& backend);

// When it returns, no worker reads a layer ahead, and none will until that layer has been called again.
void stop_reading_ahead(const Backend& backend);

}  // namespace hostmoe::detail
