// ggml changes its tables and enumerators without changing GGML_BACKEND_API_VERSION, so they are checked at load.
#pragma once

#include <string>

namespace hostmoe::llama {

// How the ggml in this process differs from the tree that the plug-in was built for; empty if nothing shows.
std::string abi_difference();

}  // namespace hostmoe::llama
