// The machine that advice is for. It is this one, but for what the user describes.
#pragma once

#include <filesystem>
#include <optional>
#include <span>

namespace hostmoe::advice {

// Sizes are in bytes, and rates in bytes a second.
struct MachineDescription {
  std::optional<double> ram{};
  std::optional<double> vram{};
  std::optional<int> cores{};
  std::optional<double> memory_rate{};
};

struct Machine {
  // So much of each is free. Without a GPU the second is 0.
  double ram = 0;
  double vram = 0;
  int cores = 0;

  // Times that were measured on this machine's workers are scaled by the first, and bounded by the second.
  double time_scale = 1;
  std::optional<double> memory_rate{};
};

// Throws Error if the free memory is neither described nor known.
Machine find_machine(const MachineDescription& described, int workers_here);

// The bytes a second that the files' disk gives for reads like those of experts. Throws Error if it refuses them.
double measure_disk_rate(std::span<const std::filesystem::path> files);

}  // namespace hostmoe::advice
