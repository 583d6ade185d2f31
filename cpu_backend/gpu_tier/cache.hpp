// The experts that the GPU keeps, and how they are switched under a running stream.
//
// For each layer the GPU has a table from experts to frames, which the kernel reads, and a mask, which makes the CPU
// skip the same experts. One copy in stream order replaces them all, so each call sees a table and a mask that agree,
// and a graph sees the change without a new capture. A frame is replaced in two such switches. The first takes its
// expert out of the table, and only then may the upload begin. The second comes once the upload has arrived, and enters
// the new one.
#pragma once

#include <future>
#include <span>
#include <vector>

#include "cpu_backend/gpu_tier/uploader.hpp"

namespace hostmoe::gpu_tier {

struct CachePlan {
  std::vector<CachePlace> places{};  // This has one for each layer.
  std::size_t index_bytes = 0;       // The tables and masks come first, and take so many.
  std::size_t bytes = 0;
};

// Gives each layer the same share of its experts, as far as the budget allows. `pays` says which layers get any.
CachePlan plan_cache(std::span<const TierLayer> layers, std::size_t budget,
                     const std::function<bool(const TierLayer&, int frames)>& pays);

class Cache {
 public:
  // It is told of the uploads as they end, on the thread that uses the cache.
  using Count = std::function<void(const GpuTierCounters&)>;

  // Fills the frames, and returns when the stream has all that it needs.
  Cache(const Context& context, Uploader& uploader, std::span<const TierLayer> layers, CachePlan plan,
        std::byte* memory, cuda::Handle stream, Count count);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  [[nodiscard]] const CachePlace& place(int layer) const { return plan_.places[layer]; }
  [[nodiscard]] const CachePolicy& policy(int layer) const { return policies_[layer]; }

  // See GpuTier::step.
  void step(cuda::Handle stream);

  // Waits for the uploads that are under way, and enters them.
  void finish_uploads(cuda::Handle stream);

 private:
  void settle();
  std::vector<Shipment> reserve_frames(std::size_t most_bytes);
  void switch_and_upload(cuda::Handle stream, std::size_t most_bytes, bool background);
  void switch_index(cuda::Handle stream);

  const Context& context_;
  Uploader& uploader_;
  std::span<const TierLayer> layers_;
  CachePlan plan_;
  std::byte* memory_;
  Count count_;
  std::vector<CachePolicy> policies_;

  std::shared_ptr<std::byte> index_;  // The tables and masks are copied from here, so it is fixed until `switched_`.
  Context::Owned switched_;
  Context::Owned arrived_;
  Receipt upload_;  // This is valid from the first switch until the second.
  std::uint64_t uploading_experts_ = 0;
  bool is_index_stale_ = true;
  int failures_in_a_row_ = 0;
  std::size_t first_layer_ = 0;
};

}  // namespace hostmoe::gpu_tier
