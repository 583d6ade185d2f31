// All the scratch memory that a call needs. A queue's jobs run one at a time, so one workspace serves every layer. It
// grows when a layer is loaded, or the background's at a layer's first call there. Its pages are touched only as far as
// the batches reach.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>

#include "cpu_backend/moe/call/activations.hpp"
#include "cpu_backend/moe/call/computation.hpp"
#include "cpu_backend/moe/call/meetings.hpp"
#include "cpu_backend/moe/call/routing.hpp"
#include "cpu_backend/moe/schedule/line.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "topology/pages.hpp"

namespace hostmoe::moe {

// What one thread needs inside a tile.
struct alignas(4096) TileScratch {
  using Sums = std::array<float, std::size_t{kernels::kMaxTileTokens} * kernels::kSumsStride>;

  // The outputs of so many tokens stay in L2 from band to band. Those of more would not, so they need no place here.
  static constexpr int kOutputTokens = 256;

  std::array<Sums, 2> sums;  // Each matrix of the phase gets one.
  std::array<float, std::size_t{kOutputTokens} * kBandRows> outputs;

  // Which tokens of a short chunk this thread has encoded, if that chunk is the present one.
  std::uint64_t encoded_chunk;
  std::bitset<kShortChunkTokens> encoded;
};

// Both need the computation's operators and codecs. The layout, which says where its arrays lie, also needs the limits
// on its chunks.
WorkspaceNeeds workspace_needs(const Computation& computation);
WorkspaceLayout lay_out_workspace(const Computation& computation, int threads);

// The same for a layer that is only planned, as if its activations were floats.
WorkspaceNeeds workspace_needs(const Outline& outline);

class Workspace {
 public:
  explicit Workspace(topology::PageSize page_size) : page_size_(page_size) {}

  // This may move the memory, so no call may be running.
  void reserve_for(const Computation& computation);

  [[nodiscard]] Routing& routing() { return routing_; }
  [[nodiscard]] Meetings& meetings() { return meetings_; }

  // Returns a number that no earlier chunk has had.
  std::uint64_t number_chunk() { return ++chunks_; }

  // A row for each token of the chunk, in one of the computation's input_codecs. For a short chunk, each thread has
  // kShortChunkTokens rows of its own instead.
  [[nodiscard]] ActivationRows inputs(const Computation& computation, const kernels::InputCodec& codec) const;

  // A row for each route. An expert's rows are in the encoding that down wants for so many routes.
  [[nodiscard]] ActivationRows intermediates(const Computation& computation, int expert_routes) const;

  // Both hold sums that one thread leaves for another. They lie apart, so that their lines stay near the same workers.
  [[nodiscard]] float* fragment_sums() const { return reinterpret_cast<float*>(arrays_.data()); }
  [[nodiscard]] float* down_sums(const Computation& computation) const {
    return reinterpret_cast<float*>(arrays_.data() + computation.layout.down_sums);
  }

  [[nodiscard]] TileScratch& scratch(int thread) const {
    return reinterpret_cast<TileScratch*>(scratch_.data())[thread];
  }

  // This has room for any of the computation's operators' scratch_bytes.
  [[nodiscard]] std::byte* panel_scratch(const Computation& computation, int thread) const {
    return arrays_.data() + computation.layout.panels + thread * computation.layout.panel_stride;
  }

  // This may be read while jobs run.
  [[nodiscard]] std::size_t bytes() const { return bytes_.load(); }

 private:
  topology::PageSize page_size_;
  Meetings meetings_;
  topology::Pages arrays_;
  topology::Pages scratch_;
  std::atomic<std::size_t> bytes_{0};
  Routing routing_;
  alignas(runtime::kContendedAlignment) std::uint64_t chunks_ = 0;
};

}  // namespace hostmoe::moe
