// All the scratch memory that a call needs. A queue's jobs run one at a time, so one workspace serves every layer. It
// grows when a layer is loaded, or the background's at a layer's first call there. Its pages are touched only as far as
// the batches reach. Each call lays out its arrays within the room that there is then, so layers of all shapes keep to
// one limit, and those that are loaded already follow when it falls.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <cstdint>
#include <limits>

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

// It needs the computation's operators and codecs.
WorkspaceNeeds workspace_needs(const Computation& computation);

// The same for a layer that is only planned, as if its activations were floats.
WorkspaceNeeds workspace_needs(const Outline& outline);

// Turns BackendOptions::workspace_limit into bytes.
std::size_t workspace_limit_in_bytes(std::size_t option);

// The largest chunk that a whole workspace of so many bytes can take.
ChunkLimits chunk_limits_within(const Outline& outline, const WorkspaceNeeds& needs, std::size_t limit);

// What a workspace takes for this layer alone. With a limit of 0, that is the least that it can do with.
std::size_t workspace_bytes_within(const Computation& computation, std::size_t limit);

// Offsets into the workspace's arrays, which begin with the fragments' sums.
struct WorkspaceLayout {
  ChunkLimits limits{};
  int experts = 0;
  std::size_t routing = 0;
  std::array<std::size_t, 4> inputs{};  // Gate and up each have two choices at most, and so four input codecs.
  std::size_t down_sums = 0;
  std::size_t intermediates = 0;
  std::size_t intermediate_stride = 0;
  std::size_t panels = 0;
  std::size_t panel_stride = 0;
  std::size_t bytes = 0;

  bool operator==(const WorkspaceLayout&) const = default;
};

class Workspace {
 public:
  explicit Workspace(topology::PageSize page_size) : page_size_(page_size) {}

  // This may move the memory, so no call may be running.
  void reserve_for(const Computation& computation);

  // Keeps later calls within so many bytes, if that is less than the limit. Any thread may call it at any time.
  void allow(std::size_t bytes) { allowance_.store(bytes); }

  // Each call begins with this, and its computation must have been reserved for. It allocates nothing.
  void lay_out_for(const Computation& computation);

  [[nodiscard]] ChunkLimits limits() const { return layout_.limits; }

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
  [[nodiscard]] float* down_sums() const { return reinterpret_cast<float*>(arrays_.data() + layout_.down_sums); }

  [[nodiscard]] TileScratch& scratch(int thread) const {
    return reinterpret_cast<TileScratch*>(scratch_.data())[thread];
  }

  // This has room for any of the computation's operators' scratch_bytes.
  [[nodiscard]] std::byte* panel_scratch(int thread) const {
    return arrays_.data() + layout_.panels + thread * layout_.panel_stride;
  }

  // This may be read while jobs run.
  [[nodiscard]] std::size_t bytes() const { return bytes_.load(); }

 private:
  static constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

  // What is left for the arrays.
  [[nodiscard]] std::size_t room_within(std::size_t limit) const;
  [[nodiscard]] std::size_t present_room() const { return room_within(std::min(limit_, allowance_.load())); }
  void keep_to(std::size_t room);

  topology::PageSize page_size_;
  Meetings meetings_;
  topology::Pages arrays_;
  topology::Pages scratch_;
  WorkspaceLayout layout_;
  std::size_t limit_ = kUnlimited;
  std::atomic<std::size_t> allowance_{kUnlimited};
  std::size_t room_ = 0;
  std::size_t least_room_ = 0;  // Some layer's smallest chunk takes so much.
  std::atomic<std::size_t> bytes_{0};
  Routing routing_;
  alignas(runtime::kContendedAlignment) std::uint64_t chunks_ = 0;
};

}  // namespace hostmoe::moe
