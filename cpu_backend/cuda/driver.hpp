// What hostmoe needs of the CUDA driver, free of its types. The driver is opened at run time, so one binary also runs
// on hosts without it. Unless stated, calls act on the current context and throw Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>

namespace hostmoe::cuda {

using Handle = void*;
using DeviceAddress = std::uint64_t;
using HostFunction = void (*)(void*);

// These are CUDA's handles for the two default streams of whichever context is current. Null also means the first.
// NOLINTBEGIN(performance-no-int-to-ptr)
inline void* const kLegacyStream = reinterpret_cast<Handle>(1);
inline void* const kPerThreadStream = reinterpret_cast<Handle>(2);
// NOLINTEND(performance-no-int-to-ptr)

inline bool is_default_stream(Handle stream) {
  return stream == nullptr || stream == kLegacyStream || stream == kPerThreadStream;
}

struct Copy {
  DeviceAddress to = 0;
  DeviceAddress from = 0;
  std::uint64_t bytes = 0;
};

struct MemoryOperation {
  enum class Kind { write_32, write_64, wait_64_at_least };
  Kind kind;
  DeviceAddress address;
  std::uint64_t value;
};

// Where work that is enqueued on one of a context's streams goes: to the stream itself, or into a graph under capture.
struct Destination {
  Handle stream = nullptr;
  std::thread::id thread{};     // This is set only for the per-thread stream.
  std::uint64_t stream_id = 0;  // It tells apart streams that have had the same handle, but is 0 under capture.
  std::uint64_t capture = 0;
  Handle graph = nullptr;  // null unless under capture

  [[nodiscard]] bool has_stream_of(const Destination& other) const {
    return stream == other.stream && thread == other.thread;
  }
  bool operator==(const Destination&) const = default;
};

class Driver {
 public:
  static std::unique_ptr<Driver> open();
  virtual ~Driver() = default;

  virtual Handle retain_primary_context(int device) = 0;
  virtual void release_primary_context(int device) noexcept = 0;
  virtual Handle lasting_primary_context(int device) = 0;  // It stays retained for as long as this object lives.
  virtual Handle context_of(Handle stream) = 0;

  // A reset ends a context and keeps its handle, but not this id. There is none if the context or the driver has gone.
  virtual std::optional<std::uint64_t> id_of(Handle context) noexcept = 0;

  virtual Destination destination_of(Handle stream) = 0;

  struct Place {
    Handle context = nullptr;
    std::optional<int> device{};
  };
  virtual Place current() = 0;  // It is empty on a thread without a context.

  // Pinned memory has no device, a pool's has no context, and pageable memory has neither. This needs no context.
  virtual Place residence_of(const void* memory) = 0;

  // See ContextScope.
  virtual int enter(Handle context) = 0;
  virtual void leave(int previous_capture_mode) noexcept = 0;

  struct Kernel {
    Handle module = nullptr;
    Handle function = nullptr;
  };
  virtual Kernel load_copy_kernel() = 0;
  virtual void unload(Kernel kernel) noexcept = 0;

  virtual std::byte* allocate_pinned(std::size_t bytes) = 0;
  virtual void free_pinned(std::byte* memory) noexcept = 0;

  // Zero for memory that the device cannot reach.
  virtual DeviceAddress device_address(const void* memory) = 0;

  // Whether a node of the graph allocates the memory for this device. Until a launch, device_address does not know it.
  virtual bool is_allocated_by(Handle graph, const void* memory) = 0;

  virtual Handle create_event() = 0;
  virtual void destroy_event(Handle event) noexcept = 0;
  virtual void record(Handle event, Handle stream) = 0;
  virtual bool has_passed(Handle event) noexcept = 0;

  // A thread that waits for such an event sleeps. For any other it would spin.
  virtual Handle create_sleeping_event() = 0;
  virtual void wait(Handle event) = 0;
  virtual bool try_to_wait(Handle event) noexcept = 0;

  // Calls `release` on a driver thread once the graph, its instances and their launches are all gone.
  virtual void tie_to_graph(Handle graph, HostFunction release, void* argument) = 0;

  virtual void enqueue_copies(Handle stream, Kernel kernel, std::span<const Copy> copies) = 0;
  // Unlike a kernel, a copy engine takes nothing from the GPU's arithmetic.
  virtual void enqueue_transfer(Handle stream, void* to, const void* from, std::size_t bytes) = 0;

  virtual void enqueue_wait(Handle stream, Handle event) = 0;
  virtual void enqueue_call(Handle stream, HostFunction function, void* argument) = 0;
  virtual void enqueue_operations(Handle stream, std::span<const MemoryOperation> operations) = 0;

  // The stream takes no turns with the default stream. It may be destroyed before its work is done.
  virtual Handle create_stream() = 0;
  virtual void destroy_stream(Handle stream) noexcept = 0;

  // Captures what `enqueue` puts on the stream, and launches that graph once.
  virtual void launch_as_graph(Handle stream, const std::function<void()>& enqueue) = 0;
};

// Makes a context current, and lets this thread allocate and query while some stream is under capture.
class ContextScope {
 public:
  ContextScope(Driver& driver, Handle context) : driver_(driver), previous_mode_(driver.enter(context)) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { driver_.leave(previous_mode_); }

 private:
  Driver& driver_;
  int previous_mode_;
};

}  // namespace hostmoe::cuda
