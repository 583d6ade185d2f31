#include "cpu_backend/moe/routing_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bitset>
#include <functional>

#include "cpu_backend/moe/arithmetic.hpp"
#include "cpu_backend/moe/elements.hpp"
#include "cpu_backend/moe/validate.hpp"
#include "hostmoe/error.hpp"

namespace hostmoe::moe {
namespace {

// A few microseconds. A chunk of one block is sorted without a phase of its own.
constexpr int kBlockSlots = 512;
constexpr int kMostBlocks = kMaxChunkRoutes / kBlockSlots;

void add_to(std::span<int> sums, std::span<const int> values) {
  std::transform(sums.begin(), sums.end(), values.begin(), sums.begin(), std::plus<>());
}

template <class T>
std::size_t bytes_of(const std::vector<T>& values) {
  return values.capacity() * sizeof(T);
}

}  // namespace

void RoutingPlan::reserve(int experts) {
  slot_experts_.resize(kMaxChunkRoutes);
  slot_weights_.resize(kMaxChunkRoutes);
  routes_.resize(kMaxChunkRoutes);
  tallies_.resize(std::max(tallies_.size(), (kMostBlocks + 1) * static_cast<std::size_t>(Tally::kinds) * experts));
  groups_.reserve(experts + kMaxChunkRoutes / kernels::kMaxTileTokens);
}

void RoutingPlan::begin(const Batch& batch, std::int64_t first_token, int tokens, const Residency& residency,
                        SlotFilter filter) {
  batch_ = &batch;
  residency_ = &residency;
  filter_ = filter;
  first_slot_ = first_token * batch.top_k;
  slots_ = tokens * batch.top_k;
  block_slots_ = round_up(kBlockSlots, batch.top_k);
  blocks_ = divide_up(slots_, block_slots_);
}

std::span<int> RoutingPlan::tally(int block, Tally kind) {
  const std::size_t experts = residency_->experts();
  return {&tallies_[(block * static_cast<int>(Tally::kinds) + static_cast<int>(kind)) * experts], experts};
}

std::span<int> RoutingPlan::slots_of(int block) {
  const int first = block * block_slots_;
  return std::span(slot_experts_).subspan(first, std::min(block_slots_, slots_ - first));
}

void RoutingPlan::count(const kernels::KernelTable& kernels, int block) {
  const std::span<int> slots = slots_of(block);
  read_ids(slots, tally(block, Tally::hits));
  const int first = block * block_slots_;
  if (batch_->router_weights.data != nullptr) {
    read_floats(kernels, batch_->router_weights, first_slot_ + first, static_cast<int>(slots.size()),
                &slot_weights_[first]);
  }
  for (std::size_t slot = 0; filter_.lightest > 0 && slot < slots.size(); slot += batch_->top_k) {
    filter_token(&slots[slot], &slot_weights_[first + slot]);
  }
  const std::span<int> routes = tally(block, Tally::routes);
  std::ranges::fill(routes, 0);
  for (const int expert : slots) {
    if (expert != kUnused) ++routes[expert];
  }
}

void RoutingPlan::read_ids(std::span<int> slots, std::span<int> hits) const {
  const int experts = residency_->experts();
  std::ranges::fill(hits, 0);
  for (int& expert : slots) {
    const std::int64_t index = first_slot_ + (&expert - slot_experts_.data());
    const std::int64_t id = read_integer(batch_->expert_ids, index);
    if (id < kUnused || id > experts) {
      throw Error(fmt::format("expert_ids[{}][{}] is {}, but the layer has {} experts (-1 and {} mark an unused slot)",
                              index / batch_->top_k, index % batch_->top_k, id, experts, experts));
    }
    expert = id == experts ? kUnused : static_cast<int>(id);
    if (expert == kUnused) continue;
    ++hits[expert];
    if (!residency_->holds(expert) || (batch_->skipped_experts != nullptr && batch_->skipped_experts[expert] != 0))
      expert = kUnused;
  }
}

void RoutingPlan::filter_token(int* experts, const float* weights) const {
  std::bitset<kMaxTopK> light;
  for (int round = 0; round < filter_.lightest; ++round) {
    int lightest = -1;
    for (int slot = 0; slot < batch_->top_k; ++slot) {
      if (experts[slot] != kUnused && !light[slot] && (lightest < 0 || weights[slot] <= weights[lightest]))
        lightest = slot;
    }
    if (lightest >= 0) light.set(lightest);
  }
  for (int slot = 0; slot < batch_->top_k; ++slot) {
    if (light[slot] != filter_.keep_lightest) experts[slot] = kUnused;
  }
}

void RoutingPlan::form_groups() {
  const auto total = [&](Tally kind) {
    const std::span<int> sums = tally(blocks_, kind);
    std::ranges::copy(tally(0, kind), sums.begin());
    for (int block = 1; block < blocks_; ++block) add_to(sums, tally(block, kind));
    return sums;
  };
  const std::span<const int> hits = total(Tally::hits);
  const std::span<const int> routes = total(Tally::routes);
  const std::span<int> starts = tally(blocks_, Tally::cursors);
  groups_.clear();
  int next = 0;
  for (int expert = 0; expert < std::ssize(hits); ++expert) {
    if (hits[expert] == 0) continue;
    if (!filter_.keep_lightest) residency_->count_hits(expert, hits[expert]);  // both sides see the same ids
    starts[expert] = next;
    // Even groups: a last one with a single token would read all the weights for little.
    for (int left = routes[expert], groups = divide_up(left, kernels::kMaxTileTokens); groups > 0; --groups) {
      const int count = divide_up(left, groups);
      groups_.push_back({expert, next, count});
      next += count;
      left -= count;
    }
  }
}

void RoutingPlan::place(int block) {
  const std::span<int> cursors = tally(block, Tally::cursors);
  std::ranges::copy(tally(blocks_, Tally::cursors), cursors.begin());
  for (int earlier = 0; earlier < block; ++earlier) add_to(cursors, tally(earlier, Tally::routes));
  for (int slot = block * block_slots_; const int expert : slots_of(block)) {
    if (expert != kUnused) routes_[cursors[expert]++] = {slot / batch_->top_k, slot, slot_weights_[slot]};
    ++slot;
  }
}

std::size_t RoutingPlan::bytes() const {
  return bytes_of(slot_experts_) + bytes_of(slot_weights_) + bytes_of(tallies_) + bytes_of(routes_) + bytes_of(groups_);
}

}  // namespace hostmoe::moe
