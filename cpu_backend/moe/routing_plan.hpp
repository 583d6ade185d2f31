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

// One token on its way through one expert.
struct Route {
  int token;  // within the chunk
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

class RoutingPlan {
 public:
  void reserve(int experts);

  // Orders routes by expert, token and slot. Each output therefore adds up its experts in an order that depends on
  // nothing else in the batch. Throws Error for an id out of range. Allocates nothing.
  void build(const kernels::KernelTable& kernels, const Batch& batch, std::int64_t first_token, int tokens,
             const Residency& residency, SlotFilter filter);

  [[nodiscard]] const Route& route(int index) const { return routes_[index]; }
  [[nodiscard]] std::span<const RouteGroup> groups() const { return groups_; }
  [[nodiscard]] std::size_t bytes() const;

 private:
  void read_ids(const Batch& batch, std::int64_t first_slot, int slots, int experts);
  void drop_absent(const Batch& batch, int slots, const Residency& residency, bool count_hits);
  void filter_token(int first_slot, int top_k, SlotFilter filter);
  void form_groups(int slots, int experts);

  std::vector<int> slot_experts_;  // the checked copy of the ids
  std::vector<float> slot_weights_;
  std::vector<int> cursors_;  // for each expert: first its route count, then where its next route goes
  std::vector<Route> routes_;
  std::vector<RouteGroup> groups_;
};

}  // namespace hostmoe::moe
