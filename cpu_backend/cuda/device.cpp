#include "cpu_backend/cuda/device.hpp"

#include <algorithm>
#include <bit>

#include "hostmoe/error.hpp"

namespace hostmoe::cuda {
namespace {

// A replay does not pass through enqueue, and a flag wakes nobody. So this host node announces them all before the
// first round.
void announce_replay(void* argument) noexcept {
  const auto& use = *static_cast<const GraphUse*>(argument);
  use.link->with_engine([&](moe::Engine* engine) {
    if (engine != nullptr) return engine->pool().expect(*use.doorbell, use.rounds.load());
    use.link->record_failure(std::make_exception_ptr(Error(ErrorKind::shut_down, "the backend has been shut down")));
  });
}

void mark_released(void* argument) noexcept { static_cast<GraphUse*>(argument)->released.store(true); }

}  // namespace

Device::Device(Driver& driver, Link& link, runtime::Doorbell& doorbell, Handle context, Handoff wanted)
    : driver_(driver),
      link_(link),
      doorbell_(doorbell),
      context_(context),
      signalling_(choose_signalling(driver, wanted)),
      kernel_(driver.load_copy_kernel()) {}

GraphUse& Device::graph_use(const Destination& destination, Handle stream) {
  for (GraphUse& use : graphs_) {
    if (use.destination == destination) return use;
  }
  graphs_.remove_if([this](const GraphUse& use) {
    return use.released.load() &&
           std::ranges::none_of(bookings_, [&](const Booking& held) { return held.graph == &use; });
  });
  GraphUse& use = graphs_.emplace_back();
  use.link = &link_;
  use.doorbell = &doorbell_;
  driver_.tie_to_graph(destination.graph, mark_released, &use);
  if (signalling_.needs_watcher) driver_.enqueue_call(stream, announce_replay, &use);
  use.destination = destination;
  return use;
}

bool Device::device_is_done_with(const Booking& booking) const {
  if (booking.graph != nullptr) return booking.graph->released.load();
  return booking.joined && driver_.has_passed(booking.last_join);
}

Booking& Device::book(const Destination& destination, Handle stream, std::size_t half) {
  half = std::bit_ceil(half);  // In powers of two, all sizes together take at most twice the largest.
  const auto suits = [&](const Booking& booking) {
    // A graph would keep a large area from everyone else for good.
    return destination.graph != nullptr ? booking.area.half() >= half && booking.area.half() <= 4 * half
                                        : booking.area.half() >= half;
  };
  if (Booking* own = find(destination, [&](const Booking& booking) {
        return booking.state == Booking::State::free && suits(booking);
      })) {
    return *own;
  }

  GraphUse* graph = destination.graph != nullptr ? &graph_use(destination, stream) : nullptr;
  const auto unused = std::ranges::find_if(bookings_, [&](const Booking& booking) {
    const bool wanted_back = booking.graph == nullptr && booking.state != Booking::State::free;
    return suits(booking) && !wanted_back && device_is_done_with(booking) && booking.area.at_rest();
  });
  Booking& booking = unused != bookings_.end() ? *unused : add_booking(half);
  booking.area.forget_requests();
  booking.state = Booking::State::free;
  booking.destination = destination;
  booking.stream = stream;
  booking.graph = graph;
  booking.joined = true;
  booking.rounds_enqueued = booking.area.rounds_started();
  booking.request = nullptr;
  return booking;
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
  Booking& booking = bookings_.back();
  booking.last_join = event;
  booking.older.store(newest_.load());
  newest_.store(&booking);
  return booking;
}

int Device::answer(moe::Engine& engine) noexcept {
  int started = 0;
  for (Booking* booking = newest_.load(); booking != nullptr; booking = booking->older.load()) {
    if (booking->area.answer(engine)) ++started;
  }
  return started;
}

void Device::release_streams() noexcept {
  for (Booking& booking : bookings_) {
    const bool rounds_to_come = booking.graph != nullptr ? !booking.graph->released.load()
                                                         : booking.rounds_enqueued > booking.area.rounds_started();
    if (signalling_.needs_watcher) booking.area.close(rounds_to_come);
  }
}

bool Device::try_to_free() noexcept {
  newest_.store(nullptr);
  try {
    const ContextScope scope(driver_, context_);
    bookings_.remove_if([this](const Booking& booking) {
      if (!device_is_done_with(booking)) return false;
      driver_.destroy_event(booking.last_join);
      driver_.free_pinned(booking.area.memory());
      return true;
    });
    if (!bookings_.empty() || !std::ranges::all_of(graphs_, [](const GraphUse& use) { return use.released.load(); })) {
      return false;
    }
    driver_.unload(kernel_);
    return true;
  } catch (const Error&) {
    return false;  // The driver itself is going, as it does at exit.
  }
}

}  // namespace hostmoe::cuda
