#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "hostmoe/export.h"
#include "hostmoe/gpu_types.hpp"
#include "hostmoe/layer.hpp"

namespace hostmoe {

/// Puts a GPU to work on the experts of some layers, with your kernels and in your memory. It streams experts there for
/// a long prompt, and caches those most in demand. Layers are named by their index in the constructor's list.
///
/// One thread at a time may use it. All streams that it is given must be ordered, as one stream is, and none may be
/// under capture. Its layers must keep the experts that they have.
class HOSTMOE_API GpuTier {
 public:
  /// The layers must share a backend, and come in the order in which they run. It uses the device's primary context.
  GpuTier(std::span<const Layer* const> layers, int top_k, int device = 0);
  GpuTier(GpuTier&& other) noexcept;
  GpuTier& operator=(GpuTier&& other) noexcept;

  /// Waits for its copies, after which the memory is yours again.
  ~GpuTier();

  /// Throws ErrorKind::unsupported if the layer's experts do not all fit one layout.
  [[nodiscard]] static FrameLayout layout_of(const Layer& layer);

  /// The split that ends soonest. `routes` and `is_on_gpu` have an entry for each expert. If the CPU gets any
  /// expert, the hidden states must go there and back, in `round_trip` seconds.
  [[nodiscard]] static PromptSplit split(std::span<const int> routes, std::span<const std::uint8_t> is_on_gpu,
                                         const GpuRates& rates, int wave_frames, double round_trip = 0);

  /// Device memory for two banks, each of which holds a wave. An empty span gives it back, and ends the streaming.
  void set_wave_memory(std::span<std::byte> memory, Stream stream);
  [[nodiscard]] int wave_frames(int layer) const;

  /// Fills the first bank with these experts, in stream order, so that you can check and time your kernel.
  void upload(int layer, std::span<const int> experts, Stream stream);

  /// Times the CPU and the link, and leaves the rates of your kernel at 0. It overwrites the first bank.
  [[nodiscard]] GpuRates measure(int layer, Stream stream);

  /// A layer stays on the CPU until it has rates. With the cache, your kernel gets a whole batch at once, and so only
  /// those of up to `most_cache_slots`.
  void set_rates(int layer, const GpuRates& rates, int most_cache_slots = 8192);

  /// The fastest way, by the rates. A batch under capture cannot have waves.
  [[nodiscard]] GpuWay way(int layer, std::int64_t tokens, bool is_captured) const;

  /// Calls `compute` for the routes of some experts, and meanwhile computes all others into the output of the batch,
  /// which is in host memory. The layer's result is the sum. After an exception, compute the whole batch in another
  /// way.
  ///
  /// Only the ids must be there at first. `fetch_inputs` brings the rest if the CPU gets a share, and this returns
  /// whether it has had one. If not, the output is not written.
  [[nodiscard]] bool run_waves(int layer, const Batch& batch, Stream stream, const std::function<void()>& fetch_inputs,
                               const std::function<void(const Wave&)>& compute);

  /// How much of a budget the cache can use. Only layers whose decoding would gain, in graphs or not, get a share.
  [[nodiscard]] std::size_t plan_cache(std::size_t budget, bool uses_graphs);

  /// Fills so much device memory. An empty span gives it back, and ends the caching.
  void set_cache_memory(std::span<std::byte> memory, Stream stream);
  [[nodiscard]] CachePlace cache_place(int layer) const;

  /// Call it between steps. It notes the demand, starts uploads, and changes tables and masks together, in stream
  /// order. It never waits. A failed upload only leaves its frames empty.
  void step(Stream stream);

  [[nodiscard]] GpuTierCounters counters() const;

 private:
  struct State;
  struct Release {
    void operator()(State* state) const noexcept;
  };
  [[nodiscard]] State& state() const;
  std::unique_ptr<State, Release> state_;
};

}  // namespace hostmoe
