// Waiting for the workers in a way that Ctrl-C can end.
#pragma once

#include <unistd.h>

#include <functional>
#include <optional>
#include <shared_mutex>

#include "python/binding/binding.hpp"

namespace hostmoe::python {

class PyFuture {
 public:
  // `start` runs without the GIL. The layer and the arrays are kept until the call has ended.
  PyFuture(nb::object layer, std::vector<Array> arrays, nb::object result, const std::function<Future()>& start);
  PyFuture(const PyFuture&) = delete;
  PyFuture& operator=(const PyFuture&) = delete;
  ~PyFuture();

  [[nodiscard]] bool ready();
  [[nodiscard]] bool wait_for(std::optional<double> seconds);
  AnyResult wait();
  void cancel();

 private:
  nb::object layer_;
  std::vector<Array> arrays_;
  nb::object result_;
  pid_t process_ = getpid();
  std::shared_mutex mutex_;  // Several threads may wait, and one of them then empties the future.
  std::exception_ptr error_;
  Future future_;
  GuardedDestruction guard_;
};

}  // namespace hostmoe::python
