// Releasing the GIL in a way that survives the interpreter's exit.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace hostmoe::python {

namespace nb = nanobind;

// Before 3.14, a finalizing interpreter ends a daemon thread that wants the GIL by unwinding it, which aborts the
// process at the first noexcept frame. Such a thread sleeps here instead, as it does in later versions.
template <class Function>
void sleep_if_finalizing(Function function) {
  try {
    function();
  } catch (abi::__forced_unwind&) {
    while (true) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { acquire(); }

  // For callbacks on this thread.
  template <class Function>
  void with_gil(Function function) {
    acquire();
    try {
      sleep_if_finalizing(function);
    } catch (...) {
      state_ = PyEval_SaveThread();
      throw;
    }
    state_ = PyEval_SaveThread();
  }

 private:
  void acquire() {
    sleep_if_finalizing([this] { PyEval_RestoreThread(state_); });
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace hostmoe::python
