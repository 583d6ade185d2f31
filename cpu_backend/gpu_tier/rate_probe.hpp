// Measures how fast the workers and the link are for one layer. It takes some tenths of a second.
#pragma once

#include "cpu_backend/gpu_tier/waves.hpp"

namespace hostmoe::gpu_tier {

GpuRates measure_rates(const Context& context, moe::Engine& engine, const Uploader& uploader, Waves& waves,
                       const TierLayer& layer, int top_k, cuda::Handle stream);

}  // namespace hostmoe::gpu_tier
