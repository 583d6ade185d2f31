#include "cpu_backend/cuda/handoff.hpp"

#include <array>
#include <new>

#include "hostmoe/error.hpp"

namespace hostmoe::cuda {
namespace {

using Kind = MemoryOperation::Kind;

constexpr std::size_t kReady = offsetof(Flags, ready);
constexpr std::size_t kDone = offsetof(Flags, done);
static_assert(offsetof(Flags, closed) == kDone + 4);

void raise_flag(Driver& driver, Handle stream, const Request& request) {
  const DeviceAddress flags = request.area->address();
  driver.enqueue_operations(
      stream, std::array{MemoryOperation{Kind::write_32, flags + kDone, 0},
                         MemoryOperation{Kind::write_64, flags + kReady, reinterpret_cast<std::uintptr_t>(&request)}});
}

void await_flag(Driver& driver, Handle stream, StagingArea& area) {
  driver.enqueue_operations(stream, std::array{MemoryOperation{Kind::wait_64_at_least, area.address() + kDone, 1}});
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

// The stream satisfies its own wait, so the trial cannot hang.
bool memory_operations_work(Driver& driver) {
  const auto release = [&driver](std::byte* memory) { driver.free_pinned(memory); };
  const std::unique_ptr<std::byte, decltype(release)> memory(driver.allocate_pinned(sizeof(Flags)), release);
  const Flags& flags = *new (memory.get()) Flags;
  const DeviceAddress address = driver.device_address(memory.get());
  constexpr std::uint64_t kMark = 0x0123456789ABCDEF;
  return driver.try_operations(std::array{MemoryOperation{Kind::write_32, address + kDone, 1},
                                          MemoryOperation{Kind::wait_64_at_least, address + kDone, 1},
                                          MemoryOperation{Kind::write_64, address + kReady, kMark}}) &&
         flags.ready.load() == kMark;
}

}  // namespace

const Signalling& choose_signalling(Driver& driver, Handoff wanted) {
  if (wanted == Handoff::host_functions) return kHostFunctions;
  if (memory_operations_work(driver)) return kMemoryOperations;
  if (wanted == Handoff::memory_operations)
    throw Error(ErrorKind::unsupported, "this CUDA driver does not run stream memory operations");
  return kHostFunctions;
}

}  // namespace hostmoe::cuda
