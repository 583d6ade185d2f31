// Groups a chunk's tokens by expert.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu_backend/moe/residency.hpp"
#include "hostmoe/batch.hpp"
#include "kernels/tile.hpp"

namespace hostmoe::moe {

// A batch goes through in chunks, which is what bounds the workspace. With 128 experts and top-8, a full chunk gives
// an expert a full tile of tokens; beyond that, larger chunks gain nothing.
inline constexpr int kMaxChunkTokens = 1024;
inline constexpr int kMaxChunkRoutes = 8192;

// A product's caller may give each route a token of its own.
constexpr int most_chunk_tokens(bool is_product) { return is_product ? kMaxChunkRoutes : kMaxChunkTokens; }

// One token on its way through one expert.
struct Route {
  int token;  // within the chunk
  int slot;   // likewise: token * top_k + its place among the token's
  float weight;
};

// Consecutive routes through one expert; no more than a tile holds.
struct RouteGroup {
  int expert;
  int first;
  int count;
};

// Splits each token's used slots in two, and picks a side: the `lightest` of the lowest router weights, or the rest.
// Among equal weights, later slots count as lighter.
struct SlotFilter {
  int lightest = 0;
  bool keep_lightest = false;
};

// Orders routes by expert, token and slot, so each output adds up its experts in an order that depends on nothing else
// in the batch. It is a counting sort whose two passes run in parallel over blocks of tokens. It allocates nothing.
class RoutingPlan {
 public:
  void reserve(int experts);

  // The batch and the residency must outlast the passes.
  void begin(const Batch& batch, std::int64_t first_token, int tokens, const Residency& residency, SlotFilter filter);
  [[nodiscard]] int blocks() const { return blocks_; }

  // In this order, each step once the one before is done for all blocks. `count` throws Error for an id out of range.
  void count(const kernels::KernelTable& kernels, int block);
  void form_groups();
  void place(int block);

  // Once the block is counted: calls `visit` with each of its slots that gives no route.
  template <class Visit>
  void for_unused_slots(int block, Visit visit) {
    for (int slot = block * block_slots_; const int expert : slots_of(block)) {
      if (expert == kUnused) visit(slot);
      ++slot;
    }
  }

  [[nodiscard]] const Route& route(int index) const { return routes_[index]; }
  [[nodiscard]] int route_count() const { return groups_.empty() ? 0 : groups_.back().first + groups_.back().count; }
  [[nodiscard]] std::span<const RouteGroup> groups() const { return groups_; }
  [[nodiscard]] std::size_t bytes() const;

 private:
  static constexpr int kUnused = -1;

  // A number for each expert.
  enum class Tally { hits, routes, cursors, kinds };
  [[nodiscard]] std::span<int> tally(int block, Tally kind);
  [[nodiscard]] std::span<int> slots_of(int block);

  void read_ids(std::span<int> slots, std::span<int> hits) const;
  void filter_token(int* experts, const float* weights) const;

  const Batch* batch_ = nullptr;
  const Residency* residency_ = nullptr;
  SlotFilter filter_;
  std::int64_t first_slot_ = 0;
  int slots_ = 0;
  int block_slots_ = 0;
  int blocks_ = 0;

  std::vector<int> slot_experts_;  // the checked copy of the ids
  std::vector<float> slot_weights_;
  std::vector<int> tallies_;  // for each block, and then for the whole chunk
  std::vector<Route> routes_;
  std::vector<RouteGroup> groups_;
};

}  // namespace hostmoe::moe
