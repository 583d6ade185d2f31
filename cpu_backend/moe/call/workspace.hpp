// All the scratch memory that a call needs. Jobs run one at a time, so one workspace serves every layer. It grows only
// when a layer is loaded.
#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "cpu_backend/moe/call/activations.hpp"
#include "cpu_backend/moe/call/computation.hpp"
#include "cpu_backend/moe/call/fragment_sums.hpp"
#include "cpu_backend/moe/call/routing.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

// What one thread needs inside a tile.
struct alignas(4096) TileScratch {
  using Sums = std::array<float, std::size_t{kernels::kMaxTileTokens} * kernels::kSumsStride>;

  std::array<Sums, 2> sums;  // Each matrix of the phase gets one.
  std::array<float, std::size_t{kMaxChunkTokens} * kernels::kMaxTileRows> outputs;
};

class Workspace {
 public:
  // This may move the memory, so no call may be running.
  void reserve_for(const Computation& computation, int threads);

  [[nodiscard]] Routing& routing() { return routing_; }
  [[nodiscard]] FragmentSums& fragment_sums() { return fragment_sums_; }

  // A row for each token of the chunk, in one of the computation's input_codecs.
  [[nodiscard]] ActivationRows inputs(const Computation& computation, const kernels::InputCodec& codec) const;

  // A row for each route. A group's rows are in the encoding that down wants for a group of that size.
  [[nodiscard]] ActivationRows intermediates(const Operator& down, int group_tokens) const;

  [[nodiscard]] TileScratch& scratch(int thread) const {
    return reinterpret_cast<TileScratch*>(scratch_.data())[thread];
  }

  // This has room for any operator's scratch_bytes.
  [[nodiscard]] std::byte* panel_scratch(int thread) const { return panels_.data() + thread * panel_stride_; }

  // This may be read while jobs run.
  [[nodiscard]] std::size_t bytes() const { return bytes_.load(); }

 private:
  Routing routing_;
  FragmentSums fragment_sums_;
  std::vector<topology::Pages> inputs_;
  topology::Pages intermediates_;
  topology::Pages scratch_;
  topology::Pages panels_;
  std::size_t panel_stride_ = 0;
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace hostmoe::moe
