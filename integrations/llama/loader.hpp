// Listens in as llama.cpp's loader finds a buffer for each weight, by asking devices whether they could use it there.
//
// Where the loader offers experts to ggml's CPU backend for repacking, the user allows their layout to change, and no
// GPU is meant to read them. We decline in ggml's name, so that they stay in a plain buffer, and later pack them
// ourselves. All other experts stay as they are. So `--no-repack`, `--no-host` and `--fit` keep their meaning.
#pragma once

#include <string_view>
#include <vector>

#include "cpu_backend/moe/layout/plan.hpp"
#include "integrations/llama/ggml.hpp"

namespace hostmoe::llama {

inline constexpr std::string_view kCpuName = "CPU";

// Stands in for ggml_backend_dev_supports_op. Throws Error for a bad setting, which makes the load fail with the cause.
bool answer_question(SupportsNode stock, const void* caller, Device* device, const Tensor& node);

enum class Offer {
  none,
  forbidden,   // They go to the CPU's plain buffer with no offer to repack them, as with `--no-repack`.
  beside_gpu,  // Some device could still read the plain buffer, so what is in there must stay readable.
  alone,
};

// What the loader last offered for experts of this name and size.
Offer offer_for(const Tensor& experts);

// Lists the experts that the loader has put in host memory, and that may get a copy, until each has been taken.
// The loader makes trial runs too, so some of these may never come.
std::vector<moe::PlannedWeights> experts_to_come();
void mark_as_taken(const std::string& name, std::size_t bytes);

// Whether the loader has named any experts, and all of those have been taken.
bool are_all_taken();

}  // namespace hostmoe::llama
