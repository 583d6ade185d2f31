// ggml changes its structs without notice. So before the plug-in reads any, it has this ggml make a small graph through
// its public functions, and looks whether each field holds what it should.
#pragma once

#include <string>

#include "integrations/llama/hooks.hpp"

namespace hostmoe::llama {

// Fills in `ggml` from the library that has this function. Returns why it cannot be used, or nothing if it can.
std::string bind_ggml(ComputeGraph compute);

}  // namespace hostmoe::llama
