#include "cpu_backend/moe/call/routing.hpp"

#include <algorithm>
#include <bitset>
#include <functional>
#include <utility>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "cpu_backend/moe/call/elements.hpp"

namespace hostmoe::moe {
namespace {

void add_to(std::span<int> sums, std::span<const int> values) {
  std::transform(sums.begin(), sums.end(), values.begin(), sums.begin(), std::plus<>());
}

// With a multiple of this many elements, every array ends on a cache line.
constexpr int kAlignedElements = kCacheLineBytes / sizeof(int);

}  // namespace

std::size_t Routing::bytes_for(int experts, int routes) {
  constexpr std::size_t kExpertBytes = kTallies * sizeof(int) + 2 * sizeof(ExpertRoutes);
  return round_up(routes, kAlignedElements) * kRouteBytes + round_up(experts, kAlignedElements) * kExpertBytes;
}

void Routing::use(std::byte* memory, int experts, int routes) {
  const auto take = [&memory]<class T>(std::span<T>& array, std::size_t size) {
    array = {reinterpret_cast<T*>(memory), size};
    memory += array.size_bytes();
  };
  const std::size_t route_room = round_up(routes, kAlignedElements);
  const std::size_t expert_room = round_up(experts, kAlignedElements);
  take(slot_experts_, route_room);
  take(slot_weights_, route_room);
  take(routes_, route_room);
  take(routes_by_token_, route_room);
  take(tallies_, kTallies * expert_room);
  take(expert_room_, expert_room);
  take(reordered_room_, expert_room);
}

void Routing::begin(const Batch& batch, const Chunk& chunk, const Residency::View& view, SlotFilter filter,
                    bool has_further_ids) {
  batch_ = &batch;
  view_ = &view;
  filter_ = filter;
  has_further_ids_ = has_further_ids;
  first_slot_ = chunk.first_token * batch.top_k;
  slots_ = chunk.slots();
  section_slots_ = chunk.section_slots();
  sections_ = chunk.sections();
}

std::span<int> Routing::tally(int section, Tally kind) {
  const std::size_t experts = view_->residency().experts();
  return {&tallies_[(section * static_cast<int>(Tally::kinds) + static_cast<int>(kind)) * experts], experts};
}

std::span<int> Routing::slots_of(int section) {
  const int first = section * section_slots_;
  return slot_experts_.subspan(first, std::min(section_slots_, slots_ - first));
}

// Calls `hit` with each expert that a slot names, and leaves kUnused in the slots that give no route.
template <class Hit>
void Routing::read_slots(const kernels::KernelTable& kernels, int section, Hit hit) {
  const std::span<int> slots = slots_of(section);
  read_ids(slots);
  for (int& expert : slots) {
    if (expert == kUnused) continue;
    hit(expert);
    if (!view_->holds(expert) || (batch_->skipped_experts != nullptr && batch_->skipped_experts[expert] != 0))
      expert = kUnused;
  }
  const int first = section * section_slots_;
  if (batch_->router_weights.data != nullptr) {
    read_floats(kernels, batch_->router_weights, first_slot_ + first, static_cast<int>(slots.size()),
                &slot_weights_[first]);
  }
  for (std::size_t slot = 0; filter_.lightest > 0 && slot < slots.size(); slot += batch_->top_k) {
    filter_token(&slots[slot], &slot_weights_[first + slot]);
  }
}

void Routing::count(const kernels::KernelTable& kernels, int section) {
  const std::span<int> hits = tally(section, Tally::hits);
  std::ranges::fill(hits, 0);
  read_slots(kernels, section, [&](int expert) { ++hits[expert]; });
  const std::span<int> routes = tally(section, Tally::routes);
  std::ranges::fill(routes, 0);
  for (const int expert : slots_of(section)) {
    if (expert != kUnused) ++routes[expert];
  }
}

void Routing::read_ids(std::span<int> slots) const {
  const int experts = view_->residency().experts();
  for (int& expert : slots) {
    const std::int64_t index = first_slot_ + (&expert - slot_experts_.data());
    const std::int64_t id = read_integer(batch_->expert_ids, index);
    if (id >= experts && has_further_ids_) {
      throw invalid_argument(
          "expert_ids[{}][{}] is {}, which in this model is no expert "
          "with weights: compute it in the runtime, and pass -1",
          index / batch_->top_k, index % batch_->top_k, id);
    }
    if (id < kUnused || id > experts) {
      throw invalid_argument("expert_ids[{}][{}] is {}, but the layer has {} experts (-1 and {} mark an unused slot)",
                             index / batch_->top_k, index % batch_->top_k, id, experts, experts);
    }
    expert = id == experts ? kUnused : static_cast<int>(id);
  }
}

void Routing::filter_token(int* experts, const float* weights) const {
  std::bitset<kMaxTopK> light;
  for (int chosen = 0; chosen < filter_.lightest; ++chosen) {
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

void Routing::add_up() {
  const auto total = [&](Tally kind) {
    const std::span<int> sums = tally(sections_, kind);
    std::ranges::copy(tally(0, kind), sums.begin());
    for (int section = 1; section < sections_; ++section) add_to(sums, tally(section, kind));
    return sums;
  };
  const std::span<const int> hits = total(Tally::hits);
  const std::span<const int> routes = total(Tally::routes);
  const std::span<int> starts = tally(sections_, Tally::cursors);
  int next = 0;
  for (int expert = 0; expert < std::ssize(hits); ++expert) {
    if (hits[expert] == 0) continue;
    // Both sides of a filter see the same ids, so only one of them counts the hits.
    if (!filter_.keep_lightest) view_->residency().count_hits(expert, hits[expert]);
    starts[expert] = next;
    next += routes[expert];
  }
  experts_ = list_experts(routes, expert_room_);
}

void Routing::place(int section) {
  const std::span<int> cursors = tally(section, Tally::cursors);
  std::ranges::copy(tally(sections_, Tally::cursors), cursors.begin());
  for (int earlier = 0; earlier < section; ++earlier) add_to(cursors, tally(earlier, Tally::routes));
  for (int slot = section * section_slots_; const int expert : slots_of(section)) {
    routes_by_token_[slot] = expert == kUnused ? kUnused : cursors[expert]++;
    if (expert != kUnused) routes_[routes_by_token_[slot]] = {slot / batch_->top_k, slot, slot_weights_[slot]};
    ++slot;
  }
  order_by_token(section);
}

void Routing::order_by_token(int section) {
  const std::span<int> entries = routes_by_token_.subspan(section * section_slots_, slots_of(section).size());
  for (std::size_t first = 0; first < entries.size(); first += batch_->top_k) {
    std::ranges::sort(entries.subspan(first, batch_->top_k));
  }
}

void Routing::sort_at_once(const kernels::KernelTable& kernels) {
  read_slots(kernels, 0, [&](int expert) {
    if (!filter_.keep_lightest) view_->residency().count_hits(expert, 1);
  });
  std::size_t routes = 0;
  for (int slot = 0; slot < slots_; ++slot) {
    routes_by_token_[slot] = kUnused;
    if (slot_experts_[slot] != kUnused) routes_[routes++] = {slot / batch_->top_k, slot, slot_weights_[slot]};
  }
  const std::span<Route> sorted = routes_.first(routes);
  std::ranges::sort(sorted, {}, [&](const Route& route) { return std::pair(slot_experts_[route.slot], route.slot); });

  std::size_t listed = 0;
  ExpertRoutes last{.expert = kUnused, .first = 0, .count = 0, .work_before = 0};
  for (int index = 0; const Route& route : sorted) {
    routes_by_token_[route.slot] = index++;
    if (const int expert = slot_experts_[route.slot]; expert != last.expert) {
      last = last.followed_by(expert, 0);
      ++listed;
    }
    ++last.count;
    expert_room_[listed - 1] = last;
  }
  experts_ = expert_room_.first(listed);
  order_by_token(0);
}

}  // namespace hostmoe::moe
