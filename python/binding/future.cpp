#include "python/binding/future.hpp"

#include <algorithm>

namespace hostmoe::python {
namespace {

// Returns whether the future became ready in time. If a signal's handler raises meanwhile, it cancels the call and
// throws.
bool wait_unless_interrupted(const Future& future, std::optional<double> seconds) {
  using Seconds = std::chrono::duration<double>;
  // To a person this is immediate. With shorter waits the thread would help compute fewer calls, which then end later.
  constexpr Seconds kBetweenChecks{0.1};
  const auto start = std::chrono::steady_clock::now();
  for (Seconds left{seconds.value_or(kBetweenChecks.count())}; left.count() > 0;) {
    if (future.wait_for(std::chrono::ceil<std::chrono::nanoseconds>(std::min(left, kBetweenChecks)))) return true;
    try {
      WithoutGil::check_signals();
    } catch (const nb::python_error&) {
      future.cancel();
      throw;
    }
    if (seconds) left = Seconds(*seconds) - (std::chrono::steady_clock::now() - start);
  }
  return future.ready();
}

}  // namespace

PyFuture::PyFuture(nb::object layer, std::vector<Array> arrays, nb::object result, const std::function<Future()>& start)
    : layer_(std::move(layer)), arrays_(std::move(arrays)), result_(std::move(result)) {
  const WithoutGil released;
  future_ = start();
}

PyFuture::~PyFuture() {
  if (future_.ready()) return;
  const WithoutGil released;
  future_ = {};
}

// The lock is taken exclusively only after the call has ended, so failing to get it means that the future is ready.
bool PyFuture::ready() {
  const std::shared_lock lock(mutex_, std::try_to_lock);
  return !lock || future_.ready();
}

void PyFuture::cancel() {
  if (const std::shared_lock lock(mutex_, std::try_to_lock); lock) future_.cancel();
}

bool PyFuture::wait_for(std::optional<double> seconds) {
  if (getpid() != process_) throw Error(ErrorKind::shut_down, "a child of fork() cannot wait for its parent's call");
  const WithoutGil released;
  const std::shared_lock lock(mutex_);
  return wait_unless_interrupted(future_, seconds);
}

AnyResult PyFuture::wait() {
  (void)wait_for(std::nullopt);
  {
    const WithoutGil released;
    const std::lock_guard lock(mutex_);
    try {
      future_.wait();
    } catch (...) {
      error_ = std::current_exception();
    }
    if (error_) std::rethrow_exception(error_);
  }
  return {result_};
}

void bind_future(nb::module_& module) {
  final_class<PyFuture>(module, "Future",
                        "A call in progress, which keeps its arrays alive. Dropping it waits for the call.")
      .def("__repr__", repr_with<PyFuture>([](PyFuture& self) { return self.ready() ? "ready" : "pending"; }))
      .def("ready", &PyFuture::ready)
      .def("wait", &PyFuture::wait, kGuarded,
           "Returns the output, or raises what made the call fail. Ctrl-C cancels the call.")
      .def(
          "wait_for", [](PyFuture& self, double seconds) { return self.wait_for(seconds); }, kGuarded,
          nb::arg("seconds"), "Waits for at most so long, and returns whether it is ready.")
      .def("cancel", &PyFuture::cancel,
           "Has the call end as soon as it can. Unless it was done by then, `wait` raises an Error of kind cancelled.");
}

}  // namespace hostmoe::python
