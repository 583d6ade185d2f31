// Where a model's parts go, and whether they fit. This is arithmetic alone, and measures nothing.
#pragma once

#include <optional>
#include <vector>

#include "advice/machine.hpp"
#include "advice/subject.hpp"

namespace hostmoe::advice {

// Sizes are in bytes.
struct Fit {
  int context = 0;  // It has so many tokens.
  double context_bytes = 0;

  // The backbone includes the context here. `gpu_layers` counts those whose experts move to the GPU.
  double gpu_backbone = 0;
  double gpu_experts = 0;
  double gpu_cache = 0;  // The GPU tier may take so much, for copies of experts that are in host memory too.
  int gpu_layers = 0;

  double host_backbone = 0;
  double host_experts = 0;
  double host_spare = 0;           // So much is left after the runtime's own share. It is negative if they do not fit.
  std::vector<int> host_layers{};  // For each of the survey's groups, it says how many layers stay.

  // Beside a GPU, llama.cpp goes on reading the experts as the file has them, so any copy of ours is a second one.
  bool runtime_keeps_experts = false;

  // Only llama.cpp can leave part of the backbone to the CPU.
  bool gpu_is_too_small = false;
  bool fits_on_gpu_alone = false;
  bool fits = false;

  // Experts that do not fit can be read from disk, unless they must be copied or the backbone does not fit either.
  bool can_run = false;
};

// Without a context, it takes the longest up to 32,768 tokens that fits.
Fit find_fit(const Subject& subject, const Machine& machine, std::optional<int> context, const LayerOptions& options);

// A smaller form of the model that fits.
struct Alternative {
  Format format;
  double expert_bytes;
  int quantize_bits = 0;  // If it is set, the model's own files do, rounded as they load. Otherwise it is a GGUF file.
};

// The largest comes first in each of the two kinds, and those that need no other files come before the others.
std::vector<Alternative> find_alternatives(const Subject& subject, const Machine& machine, std::optional<int> context);

}  // namespace hostmoe::advice
