#include "cpu_backend/cuda/device.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iterator>

#include "base/errors.hpp"

namespace hostmoe::cuda {
namespace {

// Without memory for the message, the lack of memory is recorded instead.
void record_shutdown(Link& link) noexcept {
  try {
    runtime::throw_shut_down();
  } catch (...) {
    link.record_failure(std::current_exception());
  }
}

// A replay does not pass through enqueue, and a flag wakes nobody. So this host node announces all the rounds before
// the first. It also notices another graph in the areas that this one is about to use.
void announce_replay(void* argument) noexcept {
  const auto& use = *static_cast<const GraphUse*>(argument);
  use.link->with_engine([&](moe::Engine* engine) {
    if (engine == nullptr) return record_shutdown(*use.link);
    for (const GraphUse::Claim& claim : use.claims) {
      if (use.shares_staging && claim.rounds > 0) claim.booking->area.admit_graph(*engine, claim.rounds);
    }
    if (use.watch_list == nullptr) return;
    for (const Request& round : use.rounds) use.watch_list->announce(*round.area);
    use.watch_list->wake_watcher(static_cast<int>(use.rounds.size()));
  });
}

// The count comes first, because everything may be freed once the flag is set.
void mark_released(void* argument) noexcept {
  auto& use = *static_cast<GraphUse*>(argument);
  use.released_graphs->fetch_add(1);
  use.released.store(true);
}

const Signalling& choose_or_unload(Driver& driver, Driver::Kernel kernel, Handoff wanted) {
  try {
    return choose_signalling(driver, kernel, wanted);
  } catch (...) {
    driver.unload(kernel);
    throw;
  }
}

}  // namespace

Device::Device(Driver& driver, Link& link, WatchList& watch_list, Handoff wanted, bool graphs_share_staging)
    : driver_(driver),
      link_(link),
      watch_list_(watch_list),
      graphs_share_staging_(graphs_share_staging),
      kernel_(driver.load_copy_kernel()),
      signalling_(choose_or_unload(driver, kernel_, wanted)) {}

OpenCall Device::book(const Destination& destination, std::size_t half) {
  half = std::bit_ceil(half);  // In powers of two, all sizes together take at most twice the largest.
  if (destination.graph == nullptr) return {destination, &book_for_stream(destination, half)};
  GraphUse& use = graph_use(destination);
  if (signalling_.needs_watcher || graphs_share_staging_) put_behind_announcement(use, destination);
  return {destination, &book_for_graph(use, destination, half), &use};
}

GraphUse& Device::graph_use(const Destination& destination) {
  const auto [found, is_new] = graphs_.try_emplace(destination.capture);
  GraphUse& use = found->second;
  if (is_new) {
    use.link = &link_;
    if (signalling_.needs_watcher) use.watch_list = &watch_list_;
    use.shares_staging = graphs_share_staging_;
    use.released_graphs = &released_graphs_;
    driver_.tie_to_graph(destination.graph, mark_released, &use);
    use.tied = true;
  }
  if (!use.tied) throw invalid_argument("an earlier call could not be added to this capture");
  return use;
}

// A host node costs tens of microseconds, and some runtimes give each layer a stream, so a graph has only one. The
// other streams must depend on it: CUDA cannot see that their waits do, and could otherwise run those first.
void Device::put_behind_announcement(GraphUse& use, const Destination& destination) {
  if (std::ranges::find(use.announced, destination) != use.announced.end()) return;
  if (use.announced.empty()) {
    if (use.announcement == nullptr) use.announcement = take_event();
    driver_.enqueue_call(destination.stream, announce_replay, &use);
    driver_.record(use.announcement, destination.stream);
  } else {
    driver_.enqueue_wait(destination.stream, use.announcement);
  }
  use.announced.push_back(destination);
}

bool Device::is_open(const Booking& booking, const Destination& destination) const {
  return std::ranges::any_of(
      open_calls_, [&](const OpenCall& call) { return call.booking == &booking && call.destination == destination; });
}

bool Device::device_is_done_with(const Booking& booking) const {
  return booking.graphs == 0 && booking.joined && driver_.has_passed(booking.last_join);
}

Booking& Device::book_for_stream(const Destination& destination, std::size_t half) {
  for (Booking& own : bookings_) {
    if (own.destination == destination && own.area.half() >= half && !is_open(own, destination)) return own;
  }
  Booking& booking = unused_or_new(half, SIZE_MAX);
  booking.destination = destination;
  return booking;
}

Booking& Device::book_for_graph(GraphUse& use, const Destination& destination, std::size_t half) {
  for (const auto& [claimant, own, rounds] : use.claims) {
    if (claimant == destination && own->area.half() >= half && !is_open(*own, destination)) return *own;
  }
  // The calls of one graph's streams can overlap, so an area that this graph has already is never shared again. Taking
  // the smallest leaves the larger ones for those other streams.
  Booking* chosen = nullptr;
  if (graphs_share_staging_) {
    for (Booking& other : bookings_) {
      const bool suits = other.graphs > 0 && other.area.half() >= half && !other.area.is_abandoned() &&
                         std::ranges::find(use.claims, &other, &GraphUse::Claim::booking) == use.claims.end();
      if (suits && (chosen == nullptr || other.area.half() < chosen->area.half())) chosen = &other;
    }
  }
  // A graph would keep a much larger area from the eager calls for good.
  if (chosen == nullptr) chosen = &unused_or_new(half, 4 * half);
  use.claims.push_back({destination, chosen});
  ++chosen->graphs;
  return *chosen;
}

Booking& Device::unused_or_new(std::size_t half, std::size_t largest) {
  for (Booking& booking : bookings_) {
    if (booking.area.half() >= half && booking.area.half() <= largest && !is_open(booking, booking.destination) &&
        device_is_done_with(booking) && booking.area.at_rest() && !booking.area.is_abandoned()) {
      booking.requests.clear();
      booking.destination = {};
      return booking;
    }
  }
  return add_booking(half);
}

Booking& Device::add_booking(std::size_t half) {
  std::byte* memory = driver_.allocate_pinned(sizeof(Flags) + 2 * half);
  Handle event = nullptr;
  try {
    event = driver_.create_event();
    bookings_.emplace_back(link_, memory, driver_.device_address(memory), half);
  } catch (...) {
    if (event != nullptr) driver_.destroy_event(event);
    driver_.free_pinned(memory);
    throw;
  }
  bookings_.back().last_join = event;
  return bookings_.back();
}

Handle Device::take_event() {
  if (spare_events_.empty()) return driver_.create_event();
  Handle event = spare_events_.back();
  spare_events_.pop_back();
  return event;
}

void Device::keep(const OpenCall& call, Owner owner) {
  if (call.graph != nullptr) {
    if (owner.use_count() > 0) call.graph->owners.push_back(std::move(owner));
  } else {
    call.booking->owner = std::move(owner);
    call.booking->joined = false;
  }
}

// The round is announced before the wait is enqueued, so a waiting stream never depends on this thread.
void Device::signal(const OpenCall& call) {
  if (call.graph != nullptr) {
    std::list<Request> round = {call.request};  // A replay must not expect a round whose signal CUDA refused.
    signalling_.enqueue_signal(driver_, call.destination.stream, round.front());
    call.graph->rounds.splice(call.graph->rounds.end(), round);
    ++std::ranges::find(call.graph->claims, call.booking, &GraphUse::Claim::booking)->rounds;
    return;
  }
  signalling_.enqueue_signal(driver_, call.destination.stream, *call.booking->requests.insert(call.request).first);
  if (!signalling_.needs_watcher) return;
  watch_list_.announce(call.booking->area);
  watch_list_.wake_watcher(1);
}

void Device::mark_joined(const OpenCall& call) {
  if (call.graph != nullptr) {
    if (!graphs_share_staging_ || call.request.tokens == 0) return;
    // This needs a launch of its own, since the blocks of the one that takes the output finish in any order.
    const DeviceAddress flags = call.booking->area.address();
    const Copy vacate{flags + offsetof(Flags, vacated), flags + offsetof(Flags, one), 1};
    return driver_.enqueue_copies(call.destination.stream, kernel_, std::array{vacate});
  }
  Booking& booking = *call.booking;
  // The area's own event moves on with each call, so it may never be seen to pass while the host runs ahead.
  if (booking.owner.use_count() > 0) {
    Handle event = take_event();
    driver_.record(event, call.destination.stream);
    joined_owners_.push_back({std::move(booking.owner), call.destination, event});
  }
  driver_.record(booking.last_join, call.destination.stream);
  booking.joined = true;
}

void Device::collect(std::vector<Owner>& expired) {
  if (released_graphs_.load() > 0) collect_graphs(expired);
  std::vector<Destination> behind;  // A stream that has not passed one join has not passed the later ones.
  joined_owners_.remove_if([&](JoinedOwner& joined) {
    if (std::ranges::find(behind, joined.destination) != behind.end()) return false;
    if (!driver_.has_passed(joined.join)) {
      behind.push_back(joined.destination);
      return false;
    }
    expired.push_back(std::move(joined.owner));
    spare_events_.push_back(joined.join);
    return true;
  });
}

// A graph may end with a deferred sum, and the next call on its stream must still be told so. That call stays open.
void Device::collect_graphs(std::vector<Owner>& expired) {
  for (auto entry = graphs_.begin(); entry != graphs_.end();) {
    GraphUse& use = entry->second;
    if (!use.released.load()) {
      ++entry;
      continue;
    }
    std::ranges::move(use.owners, std::back_inserter(expired));
    if (use.announcement != nullptr) spare_events_.push_back(use.announcement);
    for (const GraphUse::Claim& claim : use.claims) --claim.booking->graphs;
    std::erase_if(open_calls_, [&](const OpenCall& call) { return call.graph == &use && !call.joined; });
    for (OpenCall& call : open_calls_) {
      if (call.graph == &use) call.graph = nullptr;
    }
    released_graphs_.fetch_sub(1);
    entry = graphs_.erase(entry);
  }
}

// A round that was announced and has not started never will. No callback comes for it, so its failure is recorded here.
void Device::release_streams() noexcept {
  if (!signalling_.needs_watcher) return;
  for (const auto& [capture, use] : graphs_) {
    if (use.released.load()) continue;
    for (const GraphUse::Claim& claim : use.claims) claim.booking->outlives_backend = true;
  }
  for (Booking& booking : bookings_) {
    const bool loses_rounds = booking.area.watch.announced.load() > 0;
    if (loses_rounds) record_shutdown(link_);
    booking.area.close(loses_rounds || booking.outlives_backend);
  }
}

// Freeing waits for the device, which then passes more joins, so owners are collected once more afterwards.
bool Device::try_to_free(std::vector<Owner>& expired) {
  collect(expired);
  std::erase_if(open_calls_, [](const OpenCall& call) { return call.joined; });
  bookings_.remove_if([this](const Booking& booking) {
    if (!device_is_done_with(booking)) return false;
    driver_.destroy_event(booking.last_join);
    driver_.free_pinned(booking.area.memory());
    return true;
  });
  collect(expired);
  while (!spare_events_.empty()) driver_.destroy_event(take_event());
  if (!bookings_.empty() || !graphs_.empty() || !joined_owners_.empty()) return false;
  driver_.unload(kernel_);
  return true;
}

}  // namespace hostmoe::cuda
