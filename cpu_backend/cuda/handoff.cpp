#include "cpu_backend/cuda/handoff.hpp"

#include <array>
#include <chrono>
#include <new>
#include "base/errors.hpp"

namespace hostmoe::cuda {
namespace {

using Kind = MemoryOperation::Kind;

constexpr std::size_t kReady = offsetof(Flags, ready);
constexpr std::size_t kDone = offsetof(Flags, done);
static_assert(offsetof(Flags, closed) == kDone + 4);

void enqueue_raise(Driver& driver, Handle stream, DeviceAddress flags, std::uint64_t signal) {
  driver.enqueue_operations(stream, std::array{MemoryOperation{Kind::write_32, flags + kDone, 0},
                                               MemoryOperation{Kind::write_64, flags + kReady, signal}});
}

void enqueue_wait_for_done(Driver& driver, Handle stream, DeviceAddress flags) {
  driver.enqueue_operations(stream, std::array{MemoryOperation{Kind::wait_64_at_least, flags + kDone, 1}});
}

void raise_flag(Driver& driver, Handle stream, const Request& request) {
  enqueue_raise(driver, stream, request.area->address(), reinterpret_cast<std::uintptr_t>(&request));
}

void await_flag(Driver& driver, Handle stream, StagingArea& area) {
  enqueue_wait_for_done(driver, stream, area.address());
}

void start_round(void* argument) noexcept {
  const auto& request = *static_cast<const Request*>(argument);
  request.area->link().with_engine([&](moe::Engine* engine) {
    request.area->wait(engine);
    request.area->start(engine, request);
  });
}

// This blocks the driver's thread, but only for a round that an earlier callback has started.
void finish_round(void* argument) noexcept {
  const auto& area = *static_cast<const StagingArea*>(argument);
  area.link().with_engine([&](moe::Engine* engine) { area.wait(engine); });
}

void call_to_start(Driver& driver, Handle stream, const Request& request) {
  driver.enqueue_call(stream, start_round, const_cast<Request*>(&request));
}

void call_to_finish(Driver& driver, Handle stream, StagingArea& area) {
  driver.enqueue_call(stream, finish_round, &area);
}

constexpr Signalling kMemoryOperations = {Handoff::memory_operations, true, raise_flag, await_flag};
constexpr Signalling kHostFunctions = {Handoff::host_functions, false, call_to_start, call_to_finish};

// Plays the workers' part in one round on a stream of its own, and then in one round in a graph. A driver can accept
// memory operations and still fail to capture them, or its GPU may never see what the CPU writes during a wait.
class HandoffTrial {
 public:
  HandoffTrial(Driver& driver, Driver::Kernel kernel)
      : driver_(driver), kernel_(kernel), shared_(*new (driver.allocate_pinned(sizeof(Shared))) Shared) {}
  HandoffTrial(const HandoffTrial&) = delete;
  HandoffTrial& operator=(const HandoffTrial&) = delete;

  // Freeing waits for the device, so whatever a stuck stream may still use is left to it.
  ~HandoffTrial() {
    if (in_flight_) return;
    if (stream_ != nullptr) driver_.destroy_stream(stream_);
    driver_.free_pinned(reinterpret_cast<std::byte*>(&shared_));
  }

  bool passes() {
    address_ = driver_.device_address(&shared_);
    stream_ = driver_.create_stream();
    try {
      enqueue_round(1);
      if (!answer_round(1)) return false;
      driver_.launch_as_graph(stream_, [this] { enqueue_round(2); });
      return answer_round(2);
    } catch (const Error&) {
      shared_.flags.closed.store(1);  // The driver may have accepted the wait, and refused what follows it.
      return false;
    }
  }

 private:
  struct Shared {
    Flags flags;
    std::uint64_t answer = 0;
    std::uint64_t delivered = 0;
  };

  // The last signal tells the CPU that the copy is over.
  void enqueue_round(std::uint64_t round) {
    enqueue_raise(driver_, stream_, address_, round);
    enqueue_wait_for_done(driver_, stream_, address_);
    const Copy copy{address_ + offsetof(Shared, delivered), address_ + offsetof(Shared, answer), sizeof(std::uint64_t)};
    driver_.enqueue_copies(stream_, kernel_, std::array{copy});
    enqueue_raise(driver_, stream_, address_, ~round);
  }

  bool answer_round(std::uint64_t round) {
    in_flight_ = true;
    if (!signal_comes(round)) {
      shared_.flags.closed.store(1);
      return false;
    }
    shared_.answer = round;
    shared_.flags.done.store(1);
    in_flight_ = !signal_comes(~round);
    if (in_flight_) {
      // CUDA's wait has no time-out. A write from another stream is the only other thing that can end it.
      Handle rescuer = driver_.create_stream();
      driver_.enqueue_operations(rescuer, std::array{MemoryOperation{Kind::write_32, address_ + kDone, 1}});
      driver_.destroy_stream(rescuer);
    }
    return !in_flight_ && shared_.delivered == round;
  }

  // A round takes microseconds, but the trial may have to queue behind other work on the GPU.
  [[nodiscard]] bool signal_comes(std::uint64_t signal) const {
    constexpr auto kPatience = std::chrono::seconds(5);
    const auto has_come = [&] { return shared_.flags.ready.load() == signal; };
    const runtime::Clock::time_point start = runtime::Clock::now();
    runtime::WaitPoint never_notified;
    while (!has_come() && !runtime::has_passed(start + kPatience))
      never_notified.sleep(has_come, runtime::time_of_next_look(start));
    return has_come();
  }

  Driver& driver_;
  Driver::Kernel kernel_;
  Shared& shared_;
  DeviceAddress address_ = 0;
  Handle stream_ = nullptr;
  bool in_flight_ = false;
};

}  // namespace

const Signalling& choose_signalling(Driver& driver, Driver::Kernel kernel, Handoff wanted) {
  if (wanted == Handoff::host_functions) return kHostFunctions;
  if (HandoffTrial(driver, kernel).passes()) return kMemoryOperations;
  if (wanted == Handoff::memory_operations) throw unsupported("this CUDA driver does not run stream memory operations");
  return kHostFunctions;
}

}  // namespace hostmoe::cuda
