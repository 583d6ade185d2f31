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
#include <memory>

namespace hostmoe::python {

namespace nb = nanobind;

// From now on, if a finalizing interpreter ends the calling thread while it is inside this extension, the thread sleeps
// instead. Anywhere else it ends as usual, since its owner may be waiting to join it. This takes a few nanoseconds.
void guard_thread_at_exit() noexcept;

struct GuardPolicy {
  static void precall(PyObject** /*arguments*/, std::size_t /*count*/, nb::detail::cleanup_list* /*cleanup*/) {
    guard_thread_at_exit();
  }
  static void postcall(PyObject** /*arguments*/, std::size_t /*count*/, nb::handle /*result*/) {}
};

// Give this to every bound function that does more than return a number or a string: even making a list can start
// the garbage collector, and so run any Python code. It acts before the arguments are converted.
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
  WithoutGil() {
    guard_thread_at_exit();
    innermost_ = this;
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    innermost_ = nullptr;
    PyEval_RestoreThread(state_);
  }

  // Runs the handlers of the signals that have come, such as Ctrl-C, and throws what they raise. It does nothing unless
  // the calling thread has given up the GIL through this class.
  static void check_signals();

  // This is for callbacks on the same thread. PyGILState_Ensure would crash once the interpreter is gone.
  template <class Function>
  void with_gil(Function function) const {
    const auto release = [this](PyThreadState* /*state*/) {
      PyEval_SaveThread();
      innermost_ = this;
    };
    innermost_ = nullptr;
    PyEval_RestoreThread(state_);
    const std::unique_ptr<PyThreadState, decltype(release)> held(state_, release);
    function();
  }

 private:
  static inline thread_local const WithoutGil* innermost_ = nullptr;  // This is null while the thread has the GIL.

  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace hostmoe::python
