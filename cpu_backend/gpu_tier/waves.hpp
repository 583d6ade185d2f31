// Runs a long prompt's layer on both sides. Experts go to the GPU in waves, through two banks, so that one wave is
// being copied while the kernel computes the one before. The workers write the waves, and compute their own share in
// between.
#pragma once

#include <array>
#include <functional>
#include <future>
#include <span>

#include "cpu_backend/gpu_tier/uploader.hpp"

namespace hostmoe::gpu_tier {

class Waves {
 public:
  using Compute = std::function<void(const Wave&)>;

  Waves(const Context& context, Uploader& uploader, std::span<std::byte> memory, cuda::Handle stream);
  Waves(const Waves&) = delete;
  Waves& operator=(const Waves&) = delete;
  ~Waves();

  [[nodiscard]] int frames(const TierLayer& layer) const;

  // See GpuTier::upload.
  void upload(const TierLayer& layer, std::span<const int> experts, cuda::Handle stream);

  struct Prompt {
    const TierLayer& layer;
    const Batch& batch;
    const std::function<void()>& fetch_inputs;
    const CachePolicy* cached;  // It has no upload under way. It may be null, like the next two.
    const TierLayer* next_layer;
    const CachePolicy* next_cached;
  };

  struct Outcome {
    int sent_experts;
    bool cpu_has_computed;
  };

  // See GpuTier::run_waves.
  Outcome run(moe::Engine& engine, const Prompt& prompt, cuda::Handle stream, const Compute& compute);

 private:
  struct Half {
    std::byte* memory;
    Context::Owned released;  // The kernels that read it come before this event.
    Context::Owned arrived;
    const TierLayer* layer = nullptr;  // This is null unless it holds experts that no kernel has had yet.
    std::vector<int> experts{};
    Receipt upload{};
  };

  Outcome run_layer(moe::Engine& engine, const Prompt& prompt, cuda::Handle stream, const Compute& compute);
  void send(Half& half, const TierLayer& layer, std::span<const int> experts, cuda::Handle stream);
  void receive(Half& half, cuda::Handle stream);

  const Context& context_;
  Uploader& uploader_;
  std::size_t half_bytes_;
  std::array<Half, 2> halves_;
  int next_half_ = 0;  // This one gets the next wave, or has the earlier of two.
};

}  // namespace hostmoe::gpu_tier
