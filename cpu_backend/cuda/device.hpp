// What hostmoe keeps for one CUDA context: the copy kernel, the hand-off, and the areas with who is using each.
//
// Stream order keeps a stream's rounds apart, so its layers reuse the same areas. A graph can be launched on
// any stream at any time, so it keeps its areas to itself until it is destroyed. No area is ever freed or moved before
// shutdown. One thread at a time may call, with the context current.
#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "cpu_backend/cuda/handoff.hpp"

namespace hostmoe::cuda {

// What one stream has captured into one graph.
struct GraphUse {
  Destination destination;
  Link* link = nullptr;
  runtime::Doorbell* doorbell = nullptr;
  std::atomic<int> rounds{0};  // Each replay runs this many.
  std::atomic<bool> released{false};
};

// What the threads that enqueue know of a staging area.
struct Booking {
  enum class State {
    free,       // Its destination may use it at once, and others when the device is done with it.
    enqueued,   // It awaits its join.
    deferring,  // It holds a deferred sum for the destination's next call.
  };

  Booking(Link& link, std::byte* memory, DeviceAddress address, std::size_t half) : area(link, memory, address, half) {}

  StagingArea area;
  State state = State::free;
  Destination destination;
  Handle stream = nullptr;
  GraphUse* graph = nullptr;
  Handle last_join = nullptr;         // This is a CUDA event.
  bool joined = true;                 // Whether that event follows all that was enqueued.
  std::uint64_t rounds_enqueued = 0;  // area.rounds_started() will reach this, unless a graph has the area.
  const Request* request = nullptr;   // This request was enqueued last.
  DeviceAddress output = 0;
  std::atomic<Booking*> older{nullptr};
};

class Device {
 public:
  Device(Driver& driver, Link& link, runtime::Doorbell& doorbell, Handle context, Handoff wanted);

  [[nodiscard]] Handle context() const { return context_; }
  [[nodiscard]] const Signalling& signalling() const { return signalling_; }
  [[nodiscard]] Driver::Kernel copy_kernel() const { return kernel_; }

  template <class Predicate>
  Booking* find(Predicate matches) {
    for (Booking& booking : bookings_) {
      if (matches(booking)) return &booking;
    }
    return nullptr;
  }

  template <class Predicate>
  Booking* find(const Destination& destination, Predicate matches) {
    return find([&](const Booking& booking) { return booking.destination == destination && matches(booking); });
  }

  // Gives the destination a free area whose halves have at least that size.
  Booking& book(const Destination& destination, Handle stream, std::size_t half);

  // Starts the rounds whose flags are up. Any thread may call this at any time.
  int answer(moe::Engine& engine) noexcept;

  // Lets every stream pass, now and later, once the workers have stopped. It makes no CUDA call.
  void release_streams() noexcept;

  // Gives back the CUDA resources that no stream or graph can still use, and returns whether that was all of them.
  // It makes the context current itself.
  bool try_to_free() noexcept;

 private:
  GraphUse& graph_use(const Destination& destination, Handle stream);
  [[nodiscard]] bool device_is_done_with(const Booking& booking) const;
  Booking& add_booking(std::size_t half);

  Driver& driver_;
  Link& link_;
  runtime::Doorbell& doorbell_;
  Handle context_;
  const Signalling& signalling_;
  Driver::Kernel kernel_;
  std::list<GraphUse> graphs_;
  std::list<Booking> bookings_;
  std::atomic<Booking*> newest_{nullptr};  // The doorbell's watcher takes no lock, so it follows this list.
};

}  // namespace hostmoe::cuda
