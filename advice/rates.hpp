// Estimates of tokens a second. The experts' time on the CPU is measured, and all else follows from assumed speeds.
#pragma once

#include <span>

#include "advice/holdings.hpp"
#include "advice/layer_timer.hpp"

namespace hostmoe::advice {

// These are for a consumer's GPU on 16 lanes of PCIe 4, and for an NVMe disk. The first three are bytes a second.
inline constexpr double kLinkRate = 25e9;
inline constexpr double kGpuMemoryRate = 700e9;
inline constexpr double kDiskRate = 3e9;
inline constexpr double kGpuOperationRate = 50e12;

// One token's seconds in the experts of these layers, while their weights are in memory.
RouteTimes expert_seconds(const Survey& survey, std::span<const Holding> holdings, const Machine& machine,
                          LayerTimer& timer);

// The bytes of those experts that the memory cannot keep. With even routing, a token misses the same share of its own.
// Real routing favours some experts, and does better.
double bytes_beyond_memory(double expert_bytes, double free);

struct Rates {
  double decoding = 0;
  double prompts = 0;
  std::optional<double> experts_alone{};  // This is of decoding, without the disk, if any experts are on the CPU.

  // A prompt goes through the model in chunks of so many tokens. From `streamed_from` tokens on, sending the experts to
  // the GPU is faster than computing them on the CPU. It is unset if that is more than a chunk.
  int chunk = 0;
  std::optional<int> streamed_from{};
};

Rates estimate_rates(const Subject& subject, const Machine& machine, const Fit& fit, std::span<const Holding> holdings,
                     LayerTimer& timer, double disk_rate);

}  // namespace hostmoe::advice
