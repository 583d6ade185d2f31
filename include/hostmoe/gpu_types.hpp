#pragma once

#include "hostmoe/require_cxx20.hpp"

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "hostmoe/weights.hpp"

namespace hostmoe {

/// One of an expert's arrays in GPU memory. A frame is the room for one expert, and a bank is some frames. In a bank of
/// n frames, the arrays of all frames lie back to back, from n * offset on. `bytes` is 0 if there is no such array.
struct FrameArray {
  std::size_t offset = 0;
  std::size_t bytes = 0;

  bool operator==(const FrameArray&) const = default;
};

/// Gate followed by up, or down. Each array is dense and row-major. The first three are as a MatrixCopy has them.
struct FrameMatrix {
  Format format = Format::f32;
  int rows = 0;
  int columns = 0;

  /// These are set only if there are `scales`. Otherwise the codes are the elements or the blocks of the format.
  int bits = 0;
  int group_rows = 0;
  int group_columns = 0;
  std::string_view scale_type{};  ///< "f32", "f16", "bf16", "e8m0" or "e4m3"

  FrameArray codes{};
  FrameArray scales{};
  FrameArray zero_points{};
  FrameArray row_scales{};  ///< An f32 for each row, which multiplies its product.
  FrameArray bias{};        ///< An f32 for each row, which is added after that.

  bool operator==(const FrameMatrix&) const = default;
};

/// How one expert lies in a frame, and what your kernel must compute with it.
struct FrameLayout {
  FrameMatrix gate_up{};
  FrameMatrix down{};
  std::size_t bytes = 0;  ///< Of one frame.
  Activation activation{};
  bool router_weight_on_input = false;
};

/// The seconds that things take for one layer. A route is one token through one expert.
struct GpuRates {
  double cpu_expert = 0;  ///< The workers compute an expert for one token.
  double cpu_route = 0;   ///< They compute a route of an expert that has many.
  double cpu_write = 0;   ///< They write an expert into pinned memory.
  double upload = 0;      ///< An expert of a wave goes to the GPU, while the next is being written.
  double gpu_expert = 0;  ///< Your kernel reads an expert.
  double gpu_route = 0;   ///< It computes a route.
  double gpu_call = 0;    ///< The host launches it, outside a graph.
};

/// Who computes a batch: the CPU alone, the CPU and the cache, or the CPU and waves of experts.
enum class GpuWay { cpu, cache, waves };

/// How a prompt is shared out. The CPU takes the experts that are neither streamed nor on the GPU already.
struct PromptSplit {
  std::vector<int> streamed{};  ///< The one with the most routes comes first.
  double seconds = 0;           ///< This is an estimate.
};

/// Some routes for your kernel to compute, on the stream. The spans last until you return.
struct Wave {
  static constexpr int kCache = 2;

  int bank = 0;                            ///< 0 or 1 for a half of the wave memory, or kCache.
  std::span<const std::int32_t> slots{};   ///< For each route, token * top_k + its place among the token's.
  std::span<const std::int32_t> frames{};  ///< For each route, its expert's frame. They ascend.
};

/// Where one layer's share of the cache's memory is, in bytes from its start.
struct CachePlace {
  int frames = 0;
  std::size_t bank = 0;
  std::size_t table = 0;  ///< An int32 for each expert, and one more: its frame, or `frames` if it is not cached.
  std::size_t mask = 0;   ///< A byte for each expert. Pass it as Batch::skipped_experts.
};

/// What a GpuTier has done since it was made.
struct GpuTierCounters {
  std::uint64_t slots = 0;       ///< That layers with a cache have been asked for, up to the last step.
  std::uint64_t cache_hits = 0;  ///< Those of them whose expert was cached.
  std::uint64_t cache_uploads = 0;
  std::uint64_t failed_uploads = 0;  ///< Of the cache's. A wave's failure is thrown.
  std::uint64_t streamed_experts = 0;
};

}  // namespace hostmoe
