// How a layer's experts lie in the GPU's memory, and writing them so in the host's.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "cpu_backend/gpu_tier/cache_policy.hpp"
#include "cpu_backend/moe/loaded_layer.hpp"
#include "hostmoe/gpu_types.hpp"

namespace hostmoe::gpu_tier {

// Banks and their arrays begin at multiples of this, as any allocation of CUDA's does.
inline constexpr std::size_t kArrayAlignment = 256;

struct Bank {
  std::byte* memory = nullptr;
  int frames = 0;

  [[nodiscard]] std::byte* at(const FrameArray& array, int frame) const {
    return memory + frames * array.offset + frame * array.bytes;
  }
};

// All that the tier knows of one layer.
struct TierLayer {
  std::shared_ptr<const moe::LoadedLayer> loaded;
  FrameLayout layout;
  std::vector<int> held_experts;
  Demand demand;
  std::optional<GpuRates> rates{};
  int most_cache_slots = 0;
};

FrameLayout layout_of(const kernels::KernelTable& kernels, const moe::LoadedLayer& layer);

std::array<FrameArray, 10> arrays_of(const FrameLayout& layout);

// Writes the experts into the first frames of a bank in host memory, and returns when they are there.
void write_frames(moe::Engine& engine, const TierLayer& layer, std::span<const Move> moves, const Bank& bank,
                  bool background);

}  // namespace hostmoe::gpu_tier
