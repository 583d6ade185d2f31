// Decides who computes what, from a layer's rates. These are pure functions.
#pragma once

#include <cstdint>
#include <span>

#include "hostmoe/gpu_types.hpp"

namespace hostmoe::gpu_tier {

// See GpuTier::split.
PromptSplit split_prompt(std::span<const int> routes, std::span<const std::uint8_t> is_on_gpu, const GpuRates& rates,
                         int wave_frames, double round_trip = 0);

// What the GPU has for one layer.
struct Resources {
  int experts = 0;
  int wave_frames = 0;
  int cache_frames = 0;
  int most_cache_slots = 0;
};

GpuWay choose_way(const GpuRates& rates, const Resources& resources, std::int64_t tokens, int top_k, bool is_captured);

}  // namespace hostmoe::gpu_tier
