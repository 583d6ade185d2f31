// Keeps daemon threads from aborting the process while the interpreter exits.
//
// A finalizing interpreter ends any other thread that wants the GIL with pthread_exit, which unwinds its stack. That
// aborts the process at the first noexcept frame, and runs destructors without the GIL. It can begin in any code that
// gives the GIL up: ours, nanobind's conversions, a DLPack deleter, or whatever Python code those call. No try block of
// ours can be inside all of them, so the thread is stopped before the unwinding starts, and sleeps until the process
// ends. Python does the same by itself from version 3.14 on.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

namespace hostmoe::python {

namespace nb = nanobind;

// From now on, the calling thread sleeps where a finalizing interpreter would end it. This takes a few nanoseconds.
void guard_thread_at_exit() noexcept;

struct GuardPolicy {
  static void precall(PyObject** /*arguments*/, std::size_t /*count*/, nb::detail::cleanup_list* /*cleanup*/) {
    guard_thread_at_exit();
  }
  static void postcall(PyObject** /*arguments*/, std::size_t /*count*/, nb::handle /*result*/) {}
};

// Give this to every bound function that releases the GIL, calls Python, or converts a path or a sequence. It acts
// before the arguments are converted.
inline constexpr nb::call_policy<GuardPolicy> kGuarded{};

// Make this the last member of every bound class that holds Python objects, so that it is destroyed first. The garbage
// collector may destroy such an object on a thread that has never called us.
struct GuardedDestruction {
  GuardedDestruction() = default;
  GuardedDestruction(const GuardedDestruction&) = default;
  GuardedDestruction& operator=(const GuardedDestruction&) = default;
  ~GuardedDestruction() { guard_thread_at_exit(); }
};

class WithoutGil {
 public:
  WithoutGil() { guard_thread_at_exit(); }

 private:
  nb::gil_scoped_release released_;
};

// For a callback that the library makes on a thread that is WithoutGil. nanobind's own class may return without the
// GIL.
class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

}  // namespace hostmoe::python
