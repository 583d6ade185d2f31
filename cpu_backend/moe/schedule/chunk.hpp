// Cuts a batch into chunks, and lists a chunk's routes by expert.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/rounding.hpp"
#include "cpu_backend/moe/schedule/outline.hpp"
#include "kernels/contract.hpp"

namespace hostmoe::moe {

// Up to so many tokens, sorting and encoding take less time than a barrier would add, so they get no phase.
inline constexpr int kShortChunkTokens = 8;

// A section is the slots that one tile counts and sorts. The shortest takes a few microseconds. Adding up the sections'
// tallies is serial work, so a large chunk gets longer sections, not more.
inline constexpr int kLeastSectionSlots = 512;
inline constexpr int kMostSections = 16;

// This is the cost model. Work is the time that one weight takes, counted in tokens. Reading a weight takes as long as
// multiplying it by about four, and the two overlap. That holds for every format (2.3 to 4.6 on Zen 3), since wider
// weights also have slower arithmetic.
inline constexpr int kReadingWork = 4;
constexpr int work_of(int tokens) { return std::max(tokens, kReadingWork); }

// The routes through one expert, which are consecutive after sorting.
struct ExpertRoutes {
  int expert;
  int first;
  int count;
  int work_before;  // This is the sum over the chunk's earlier experts.

  [[nodiscard]] ExpertRoutes followed_by(int next_expert, int routes) const {
    return {next_expert, first + count, routes, count == 0 ? work_before : work_before + work_of(count)};
  }
};

struct Chunk {
  std::int64_t first_token = 0;
  int tokens = 0;
  int top_k = 0;

  // A short chunk has no phases but gate_up and down. The thread that begins it sorts its routes, each worker encodes
  // the tokens that it needs for itself, and whoever finishes a band of down sums it.
  bool is_short = false;

  // Whether it has the phases of these names. That depends on the page cache, so a plan has none.
  bool fetches = false;
  bool cools = false;
  bool places = false;

  bool is_background = false;

  std::span<const ExpertRoutes> experts{};  // Those with routes. They are known once the routes have been counted.

  [[nodiscard]] int slots() const { return tokens * top_k; }
  [[nodiscard]] int routes() const { return experts.empty() ? 0 : experts.back().first + experts.back().count; }
  [[nodiscard]] int work() const { return experts.empty() ? 0 : experts.back().followed_by(0, 0).work_before; }

  // A section holds whole tokens.
  [[nodiscard]] int section_slots() const {
    return round_up(std::max(kLeastSectionSlots, divide_up(slots(), kMostSections)), top_k);
  }
  [[nodiscard]] int sections() const { return divide_up(slots(), section_slots()); }

  // The chunk that follows this one in a batch, or one without tokens at the batch's end. Chunks are of even size,
  // because each reads all the weights that it routes to, however few tokens it has.
  [[nodiscard]] Chunk next(std::int64_t batch_tokens, const Outline& outline, ChunkLimits limits) const {
    const std::int64_t first = first_token + tokens;
    const std::int64_t left = batch_tokens - first;
    if (left == 0) return {first, 0, top_k};
    const std::int64_t most = std::min(limits.tokens, limits.routes / top_k);
    const int count = static_cast<int>(divide_up(left, divide_up(left, most)));
    return {first, count, top_k,
            outline.has_down() && count <= kShortChunkTokens && count * top_k <= kLeastSectionSlots};
  }
};

// Lists the experts that have any routes in `room`, and returns the part of it that they fill.
std::span<const ExpertRoutes> list_experts(std::span<const int> routes_of_expert, std::span<ExpertRoutes> room);

// What the workspace's arrays take, in bytes, beside the sums of down.
struct WorkspaceNeeds {
  std::size_t token;   // This is a hidden state in all of its encodings.
  std::size_t route;   // This is an intermediate, and the route's place in the sort.
  std::size_t thread;  // This is what each thread needs, whatever the batch.
  std::size_t other = 0;
};

// Returns the largest chunk whose arrays fit into so many bytes, or the smallest that there is if none does.
ChunkLimits chunk_limits(const Outline& outline, const WorkspaceNeeds& needs, std::size_t bytes);

}  // namespace hostmoe::moe
