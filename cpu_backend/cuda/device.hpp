// What hostmoe keeps for one CUDA context: the copy kernel, the hand-off, and the slots with who is using each.
//
// Stream order keeps a stream's rounds apart, so its layers take turns in the same slots. A graph can be launched on
// any stream at any time, so it keeps its slots to itself until it is destroyed. No slot is ever freed or moved before
// shutdown. One thread at a time may call, with the context current.
#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "cpu_backend/cuda/handoff.hpp"

namespace hostmoe::cuda {

// One stream's part in a captured graph.
struct GraphUse {
  Lane lane;
  Link* link = nullptr;
  runtime::Doorbell* doorbell = nullptr;
  std::atomic<int> rounds{0};  // in one replay
  std::atomic<bool> released{false};
};

// The enqueuing side's record of a slot.
struct Booking {
  enum class State {
    free,       // for the lane's next call; for other lanes once the device is done with it
    submitted,  // awaits its join
    deferring,  // holds a deferred sum for the lane's next call
  };

  Booking(Link& link, std::byte* memory, DeviceAddress address, std::size_t half) : slot(link, memory, address, half) {}

  Slot slot;
  State state = State::free;
  Lane lane;
  Handle stream = nullptr;
  GraphUse* graph = nullptr;
  Handle last_join = nullptr;         // an event
  bool joined = true;                 // whether that event follows all that was enqueued
  std::uint64_t rounds_enqueued = 0;  // outside graphs, counted on from the slot's own count
  const Request* request = nullptr;   // the latest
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
  Booking* find(const Lane& lane, Predicate matches) {
    return find([&](const Booking& booking) { return booking.lane == lane && matches(booking); });
  }

  // A free slot with halves of at least that size, now the lane's.
  Booking& book(const Lane& lane, Handle stream, std::size_t half);

  // Starts the rounds whose flags are up. Any thread may call this at any time.
  int answer(moe::Engine& engine) noexcept;

  // After the workers have stopped: lets every stream pass, now and later. It makes no CUDA call.
  void release_streams() noexcept;

  // Gives back the CUDA resources that no stream or graph can still use, and returns whether that was all of them.
  // It makes the context current itself.
  bool try_to_free() noexcept;

 private:
  GraphUse& graph_use(const Lane& lane, Handle stream);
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
  std::atomic<Booking*> newest_{nullptr};  // the same, for the watcher, which takes no lock
};

}  // namespace hostmoe::cuda
