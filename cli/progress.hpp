#pragma once

#include <functional>

namespace hostmoe::cli {

// Draws a bar on the standard error, and wipes it at the end. Empty unless that is a terminal.
std::function<void(int done, int total)> progress_bar();

}  // namespace hostmoe::cli
