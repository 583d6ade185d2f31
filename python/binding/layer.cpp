// Layer and Future.
#include <dlfcn.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <memory>

#include "integrations/openmp.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/call.hpp"
#include "python/binding/gil.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

// The runtime in the global scope, where PyTorch puts its own once it is imported. A wheel carries another.
integrations::OpenMp global_openmp() {
  static void* const process = dlopen(nullptr, RTLD_NOW);
  static std::atomic<integrations::OpenMp> runtime;
  if (!runtime.load().found()) runtime = integrations::OpenMp(process);
  return runtime;
}

class PyFuture {
 public:
  PyFuture(nb::object owner, const Layer& layer, Call call) : owner_(std::move(owner)), call_(std::move(call)) {
    const WithoutGil released;
    future_ = layer.submit(call_.batch);
  }

  PyFuture(const PyFuture&) = delete;
  PyFuture& operator=(const PyFuture&) = delete;

  ~PyFuture() {
    if (future_.ready()) return;
    const WithoutGil released;
    future_ = {};
  }

  [[nodiscard]] bool ready() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    return lock && future_.ready();
  }

  nb::object wait() {
    if (getpid() != process_) throw Error(ErrorKind::shut_down, "a child of fork() cannot wait for its parent's call");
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
    return call_.result;
  }

 private:
  nb::object owner_;
  Call call_;
  pid_t process_ = getpid();
  std::mutex mutex_;  // several threads may wait
  std::exception_ptr error_;
  Future future_;
  GuardedDestruction guard_;
};

class PyLayer {
 public:
  PyLayer(PyBackend& backend, Layer layer, nb::object source)
      : backend_(backend), backend_object_(nb::find(backend)), source_(std::move(source)), layer_(std::move(layer)) {}

  [[nodiscard]] const Layer& layer() const { return layer_; }

  [[nodiscard]] nb::object forward(const CallArguments& arguments) const {
    const Call call(layer_, arguments, Reader::blocking_call);
    {
      const WithoutGil released;
      if (backend_.shares_cores) {
        backend_.backend->check_streams();  // throws in a child of fork(), where OpenMP would hang
        global_openmp().run_while_team_sleeps(0, [&] { layer_.forward(call.batch); });
      } else {
        layer_.forward(call.batch);
      }
    }
    return call.result;
  }

  [[nodiscard]] std::unique_ptr<PyFuture> submit(const CallArguments& arguments) const {
    return std::make_unique<PyFuture>(nb::find(*this), layer_, Call(layer_, arguments, Reader::cpu));
  }

  void enqueue(void* stream, const CallArguments& arguments, int deferred_experts) {
    Call call(layer_, arguments, Reader::stream);
    {
      const WithoutGil released;
      layer_.enqueue(call.batch, Stream(stream), {deferred_experts});
    }
    enqueued_.insert_or_assign(stream, std::move(call));
    backend_.log_warnings();
  }

  nb::object join(void* stream) {
    const auto found = enqueued_.find(stream);
    if (found == enqueued_.end()) throw Error(ErrorKind::invalid_argument, "this layer has no batch on that stream");
    nb::object result = found->second.result;
    {
      const WithoutGil released;
      layer_.join(Stream(stream));
    }
    enqueued_.erase(stream);  // only now, so that a refused join can be repeated
    return result;
  }

 private:
  PyBackend& backend_;
  nb::object backend_object_;
  nb::object source_;
  std::map<void*, Call> enqueued_;
  Layer layer_;  // It must be destroyed before the members that it reads.
  GuardedDestruction guard_;
};

void* stream_handle(nb::handle stream) {
  const nb::object number =
      nb::isinstance<nb::int_>(stream) ? nb::borrow(stream) : nb::getattr(stream, "cuda_stream", stream);
  std::uintptr_t handle = 0;
  if (!nb::try_cast(number, handle, false)) {
    throw nb::type_error("stream must be a torch.cuda.Stream, or a CUDA stream's handle as an integer");
  }
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

template <class Result, Result (PyLayer::*Method)(const CallArguments&) const>
Result host_call(const PyLayer& self, nb::handle states, nb::handle ids, nb::handle weights, nb::handle output,
                 nb::handle skipped) {
  return (self.*Method)({states, ids, weights, output, skipped});
}

void enqueue(PyLayer& self, nb::handle stream, nb::handle states, nb::handle ids, nb::handle weights, nb::handle output,
             nb::handle skipped, int deferred_experts) {
  self.enqueue(stream_handle(stream), {states, ids, weights, output, skipped}, deferred_experts);
}

}  // namespace

nb::object wrap_layer(PyBackend& backend, Layer layer, nb::object source) {
  return nb::cast(std::make_unique<PyLayer>(backend, std::move(layer), std::move(source)));
}

void bind_layer(nb::module_& module) {
  nb::class_<PyFuture>(module, "Future").def("ready", &PyFuture::ready).def("wait", &PyFuture::wait);

  const auto states = "hidden_states"_a.none();
  const auto ids = "expert_ids"_a.none();
  const auto weights = "router_weights"_a.none();
  const auto output = "output"_a = nb::none();
  const auto skipped = "skipped_experts"_a = nb::none();
  nb::class_<PyLayer>(module, "Layer", nb::is_weak_referenceable())
      .def("forward", host_call<nb::object, &PyLayer::forward>, kGuarded, states, ids, weights, nb::kw_only(), output,
           skipped)
      .def("submit", host_call<std::unique_ptr<PyFuture>, &PyLayer::submit>, kGuarded, states, ids, weights,
           nb::kw_only(), output, skipped)
      .def("enqueue", enqueue, kGuarded, "stream"_a, states, ids, weights, nb::kw_only(), output, skipped,
           "deferred_experts"_a = 0)
      .def(
          "join", [](PyLayer& self, nb::handle stream) { return self.join(stream_handle(stream)); }, kGuarded,
          "stream"_a)
      .def(
          "fetch",
          [](const PyLayer& self, const std::vector<int>& experts) {
            const Layer& layer = self.layer();
            const WithoutGil released;
            layer.fetch(experts);
          },
          kGuarded, "experts"_a)
      .def(
          "expert_hits", [](const PyLayer& self) { return self.layer().expert_hits(); }, kGuarded)
      .def_prop_ro("expert_count", [](const PyLayer& self) { return self.layer().expert_count(); })
      .def_prop_ro("hidden_size", [](const PyLayer& self) { return self.layer().hidden_size(); })
      .def_prop_ro("intermediate_size", [](const PyLayer& self) { return self.layer().intermediate_size(); })
      .def_prop_ro("weight_bytes", [](const PyLayer& self) { return self.layer().weight_bytes(); });
}

}  // namespace hostmoe::python
