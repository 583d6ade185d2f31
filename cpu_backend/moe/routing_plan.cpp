#include "cpu_backend/moe/routing_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bitset>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/elements.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::moe {
namespace {

constexpr int kUnused = -1;

template <class T>
std::size_t bytes_of(const std::vector<T>& values) {
  return values.capacity() * sizeof(T);
}

}  // namespace

void RoutingPlan::reserve(int experts) {
  slot_experts_.resize(kMaxChunkRoutes);
  slot_weights_.resize(kMaxChunkRoutes);
  routes_.resize(kMaxChunkRoutes);
  cursors_.resize(std::max<std::size_t>(cursors_.size(), experts));
  groups_.reserve(experts + kMaxChunkRoutes / kernels::kMaxTileTokens);
}

void RoutingPlan::build(const kernels::KernelTable& kernels, const Batch& batch, std::int64_t first_token, int tokens,
                        const Residency& residency, SlotFilter filter) {
  const int experts = residency.experts();
  const std::int64_t first_slot = first_token * batch.top_k;
  read_ids(batch, first_slot, tokens * batch.top_k, experts);
  drop_absent(batch, tokens * batch.top_k, residency, !filter.keep_lightest);  // both sides see the same ids
  read_floats(kernels, batch.router_weights, first_slot, tokens * batch.top_k, slot_weights_.data());
  if (filter.lightest > 0) {
    for (int token = 0; token < tokens; ++token) filter_token(token * batch.top_k, batch.top_k, filter);
  }
  form_groups(tokens * batch.top_k, experts);
  for (int token = 0; token < tokens; ++token) {
    for (int slot = token * batch.top_k; slot < (token + 1) * batch.top_k; ++slot) {
      const int expert = slot_experts_[slot];
      if (expert != kUnused) routes_[cursors_[expert]++] = {token, slot_weights_[slot]};
    }
  }
}

void RoutingPlan::read_ids(const Batch& batch, std::int64_t first_slot, int slots, int experts) {
  for (int slot = 0; slot < slots; ++slot) {
    const std::int64_t index = first_slot + slot;
    const std::int64_t id = read_integer(batch.expert_ids, index);
    if (id < kUnused || id > experts) {
      throw Error(fmt::format("expert_ids[{}][{}] is {}, but the layer has {} experts (-1 and {} mark an unused slot)",
                              index / batch.top_k, index % batch.top_k, id, experts, experts));
    }
    slot_experts_[slot] = id == experts ? kUnused : static_cast<int>(id);
  }
}

void RoutingPlan::drop_absent(const Batch& batch, int slots, const Residency& residency, bool count_hits) {
  for (int& expert : std::span(slot_experts_).first(slots)) {
    if (expert == kUnused) continue;
    if (count_hits) residency.count_hit(expert);
    if (!residency.holds(expert) || (batch.skipped_experts != nullptr && batch.skipped_experts[expert] != 0))
      expert = kUnused;
  }
}

void RoutingPlan::filter_token(int first_slot, int top_k, SlotFilter filter) {
  int* experts = &slot_experts_[first_slot];
  const float* weights = &slot_weights_[first_slot];
  std::bitset<kMaxTopK> light;
  for (int round = 0; round < filter.lightest; ++round) {
    int lightest = -1;
    for (int slot = 0; slot < top_k; ++slot) {
      if (experts[slot] != kUnused && !light[slot] && (lightest < 0 || weights[slot] <= weights[lightest]))
        lightest = slot;
    }
    if (lightest >= 0) light.set(lightest);
  }
  for (int slot = 0; slot < top_k; ++slot) {
    if (light[slot] != filter.keep_lightest) experts[slot] = kUnused;
  }
}

void RoutingPlan::form_groups(int slots, int experts) {
  std::fill_n(cursors_.begin(), experts, 0);
  for (int slot = 0; slot < slots; ++slot) {
    if (slot_experts_[slot] != kUnused) ++cursors_[slot_experts_[slot]];
  }
  groups_.clear();
  int next = 0;
  for (int expert = 0; expert < experts; ++expert) {
    int left = cursors_[expert];
    cursors_[expert] = next;
    // Even groups: a last one with a single token would read all the weights for little.
    for (int groups = divide_up(left, kernels::kMaxTileTokens); groups > 0; --groups) {
      const int count = divide_up(left, groups);
      groups_.push_back({expert, next, count});
      next += count;
      left -= count;
    }
  }
}

std::size_t RoutingPlan::bytes() const {
  return bytes_of(slot_experts_) + bytes_of(slot_weights_) + bytes_of(cursors_) + bytes_of(routes_) + bytes_of(groups_);
}

}  // namespace hostmoe::moe
