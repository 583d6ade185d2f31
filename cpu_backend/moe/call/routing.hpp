// Reads a chunk's expert ids, and sorts its routes by expert.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "cpu_backend/moe/call/prefetch.hpp"
#include "cpu_backend/moe/schedule/chunk.hpp"
#include "cpu_backend/moe/store/residency.hpp"
#include "cpu_backend/runtime/wait_point.hpp"
#include "hostmoe/batch.hpp"
#include "kernels/contract.hpp"

namespace hostmoe::moe {

// One token on its way through one expert. Every slot that is computed here gives one route.
struct Route {
  int token;  // This and the slot count from the chunk's start.
  int slot;
  float weight;
};

// Splits each token's used slots in two: so many `lightest` with the lowest router weights, and the rest. It keeps one
// of the two sides. Among equal weights, later slots count as lighter.
struct SlotFilter {
  int lightest = 0;
  bool keep_lightest = false;
};

// Routes are ordered by expert, token and slot, so each output adds up its experts in an order that depends on nothing
// else in the batch. This is a counting sort, whose two passes each run in parallel over the chunk's sections.
class Routing {
 public:
  // Each route needs so much memory, and `bytes_for` adds what the experts and the alignment need.
  static constexpr std::size_t kRouteBytes = sizeof(Route) + sizeof(float) + 2 * sizeof(int);
  static std::size_t bytes_for(int experts, int routes);

  // The memory must begin a cache line, and may hold anything.
  void use(std::byte* memory, int experts, int routes);

  // The batch and the view must outlast the passes.
  void begin(const Batch& batch, const Chunk& chunk, const Residency::View& view, SlotFilter filter,
             bool has_further_ids);

  // Call these in this order, each once the one before is done for all sections. `count` throws Error for an id that is
  // out of range.
  void count(const kernels::KernelTable& kernels, int section);
  void add_up();
  void place(int section);

  // Does the work of those three for a short chunk. Its time does not depend on the number of experts.
  void sort_at_once(const kernels::KernelTable& kernels);

  // Calls `visit` with each slot of a counted section that gives no route.
  template <class Visit>
  void for_unused_slots(int section, Visit visit) {
    for (int slot = section * section_slots_; const int expert : slots_of(section)) {
      if (expert == kUnused) visit(slot);
      ++slot;
    }
  }

  // Calls `visit` with the index of each of a token's routes, in rising order.
  template <class Visit>
  void for_routes_of(int token, int top_k, Visit visit) const {
    for (const int route : routes_by_token_.subspan(token * top_k, top_k)) {
      if (route != kUnused) visit(route);
    }
  }

  // The same experts, with those for which `is_late` holds at the end. Only phases whose results do not depend on the
  // experts' order may use this. `is_late` is asked once for each.
  template <class IsLate>
  std::span<const ExpertRoutes> experts_with_late_last(IsLate is_late) {
    const std::span<ExpertRoutes> reordered = reordered_room_.first(experts_.size());
    auto front = reordered.begin();
    auto back = reordered.end();
    for (const ExpertRoutes& routes : experts_) *(is_late(routes.expert) ? --back : front++) = routes;
    std::reverse(back, reordered.end());
    for (int work = 0; ExpertRoutes & routes : reordered)
      routes.work_before = std::exchange(work, work + work_of(routes.count));
    return reordered;
  }

  void prefetch_routes(const Chunk& chunk) const {
    prefetch(chunk.experts.data(), chunk.experts.size());
    prefetch(routes_.data(), chunk.slots());
    prefetch(routes_by_token_.data(), chunk.slots());
  }

  [[nodiscard]] const Route& route(int index) const { return routes_[index]; }
  [[nodiscard]] std::span<const ExpertRoutes> experts() const { return experts_; }

 private:
  static constexpr int kUnused = -1;

  // A tally has a number for each expert: the slots that name it, those of them that give routes, or where its next
  // route goes.
  enum class Tally { hits, routes, cursors, kinds };
  static constexpr int kTallies = (kMostSections + 1) * static_cast<int>(Tally::kinds);
  [[nodiscard]] std::span<int> tally(int section, Tally kind);
  [[nodiscard]] std::span<int> slots_of(int section);

  template <class Hit>
  void read_slots(const kernels::KernelTable& kernels, int section, Hit hit);
  void read_ids(std::span<int> slots) const;
  void filter_token(int* experts, const float* weights) const;
  void order_by_token(int section);

  std::span<int> slot_experts_;  // This is the checked copy of the ids.
  std::span<float> slot_weights_;
  std::span<int> tallies_;  // Each section's come first, and then those of the whole chunk.
  std::span<Route> routes_;
  std::span<int> routes_by_token_;  // This has top_k entries for each token.
  std::span<ExpertRoutes> expert_room_;
  std::span<ExpertRoutes> reordered_room_;

  // Every tile reads the members above, so those that change with each chunk are on another cache line.
  alignas(runtime::kContendedAlignment) const Batch* batch_ = nullptr;
  const Residency::View* view_ = nullptr;
  SlotFilter filter_;
  bool has_further_ids_ = false;  // See Experts::router_has_further_ids.
  std::int64_t first_slot_ = 0;
  int slots_ = 0;
  int section_slots_ = 0;
  int sections_ = 0;
  std::span<const ExpertRoutes> experts_;
};

}  // namespace hostmoe::moe
