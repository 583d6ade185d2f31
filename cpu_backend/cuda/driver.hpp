// What hostmoe needs of the CUDA driver, free of its types. The driver is opened at run time, so one binary also runs
// on hosts without it. Unless stated, calls act on the current context and throw Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace hostmoe::cuda {

using Handle = void*;
using DeviceAddress = std::uint64_t;
using HostFunction = void (*)(void*);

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

// Where work that is enqueued on a stream goes: to the stream itself, or into a graph under capture.
struct Destination {
  Handle context = nullptr;
  std::uint64_t stream = 0;  // the stream's unique id, or under capture its handle
  std::uint64_t capture = 0;
  Handle graph = nullptr;  // null unless under capture

  bool operator==(const Destination&) const = default;
};

class Driver {
 public:
  static std::unique_ptr<Driver> open();
  virtual ~Driver() = default;

  virtual Handle retain_primary_context(int device) = 0;
  virtual void release_primary_context(int device) noexcept = 0;
  virtual Handle context_of(Handle stream) = 0;
  virtual Destination destination_of(Handle context, Handle stream) = 0;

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

  virtual Handle create_event() = 0;
  virtual void destroy_event(Handle event) noexcept = 0;
  virtual void record(Handle event, Handle stream) = 0;
  virtual bool has_passed(Handle event) noexcept = 0;

  // Calls `release` on a driver thread once the graph, its instances and their launches are all gone.
  virtual void tie_to_graph(Handle graph, HostFunction release, void* argument) = 0;

  virtual void enqueue_copies(Handle stream, Kernel kernel, std::span<const Copy> copies) = 0;
  virtual void enqueue_call(Handle stream, HostFunction function, void* argument) = 0;
  virtual void enqueue_operations(Handle stream, std::span<const MemoryOperation> operations) = 0;

  // Runs operations on a stream of its own and waits for them. False if the driver refuses.
  virtual bool try_operations(std::span<const MemoryOperation> operations) = 0;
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
