// Cuts a batch into chunks, and a chunk's routes into groups.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/contract.hpp"
#include "kernels/rounding.hpp"

namespace hostmoe::moe {

// A batch goes through a layer in chunks, which is what bounds the workspace. With 128 experts and top-8, a full chunk
// gives each expert a full tile of tokens.
inline constexpr int kMaxChunkTokens = 1024;
inline constexpr int kMaxChunkRoutes = 8192;

// A section is the slots that one tile counts and sorts. So many take a few microseconds.
inline constexpr int kSectionSlots = 512;

// Consecutive routes through one expert, after sorting. A group has no more routes than a tile has tokens.
struct RouteGroup {
  int expert;
  int first;
  int count;
};

struct Chunk {
  std::int64_t first_token = 0;
  int tokens = 0;
  int top_k = 0;
  std::span<const RouteGroup> groups{};  // These are known once the routes have been counted.

  [[nodiscard]] int slots() const { return tokens * top_k; }
  [[nodiscard]] int routes() const { return groups.empty() ? 0 : groups.back().first + groups.back().count; }

  // A section holds whole tokens.
  [[nodiscard]] int section_slots() const { return round_up(kSectionSlots, top_k); }
  [[nodiscard]] int sections() const { return divide_up(slots(), section_slots()); }

  // The chunk that follows this one in a batch, or one without tokens at the batch's end. Chunks are of even size,
  // because each reads all the weights that it routes to, however few tokens it has.
  [[nodiscard]] Chunk next(std::int64_t batch_tokens, int most_tokens) const {
    const std::int64_t first = first_token + tokens;
    const std::int64_t left = batch_tokens - first;
    if (left == 0) return {first, 0, top_k};
    const std::int64_t most = std::min(most_tokens, kMaxChunkRoutes / top_k);
    return {first, static_cast<int>(divide_up(left, divide_up(left, most))), top_k};
  }
};

// Replaces `groups` with those for so many routes through each expert. An expert's groups are of even size, because a
// last one with a single token would read all the weights for little.
inline void form_groups(std::span<const int> routes_of_expert, std::vector<RouteGroup>& groups) {
  groups.clear();
  int first = 0;
  for (int expert = 0; expert < std::ssize(routes_of_expert); ++expert) {
    for (int left = routes_of_expert[expert]; left > 0;) {
      const int count = divide_up(left, divide_up(left, kernels::kMaxTileTokens));
      groups.push_back({expert, first, count});
      first += count;
      left -= count;
    }
  }
}

}  // namespace hostmoe::moe
