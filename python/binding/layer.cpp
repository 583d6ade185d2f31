// Layer.
#include <dlfcn.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <list>
#include <map>
#include <memory>

#include "integrations/openmp.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/call.hpp"
#include "python/binding/future.hpp"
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

class PyLayer {
 public:
  PyLayer(PyBackend& backend, Layer layer, nb::object source)
      : backend_(backend), backend_object_(nb::find(backend)), source_(std::move(source)), layer_(std::move(layer)) {}

  [[nodiscard]] const Layer& layer() const { return layer_; }
  [[nodiscard]] Layer& layer() { return layer_; }

  [[nodiscard]] nb::object forward(const CallArguments& arguments) const {
    const Call call(layer_, arguments, Reader::blocking_call);
    {
      const WithoutGil released;
      if (backend_.shares_cores) {
        global_openmp().run_while_team_sleeps(0, [&] { layer_.forward(call.batch); });
      } else {
        layer_.forward(call.batch);
      }
    }
    return call.result;
  }

  [[nodiscard]] std::unique_ptr<PyFuture> submit(const CallArguments& arguments) const {
    const Call call(layer_, arguments, Reader::cpu);
    return std::make_unique<PyFuture>(nb::find(*this), call.arrays(), call.result,
                                      [&] { return layer_.submit(call.batch); });
  }

  [[nodiscard]] std::unique_ptr<PyFuture> write_experts(const std::vector<PyMatrixCopy>& given) const {
    std::vector<Array> arrays;
    std::vector<MatrixCopy> copies;
    copies.reserve(given.size());
    for (const PyMatrixCopy& copy : given) copies.push_back(copy.with_arrays(layer_, arrays));
    return std::make_unique<PyFuture>(nb::find(*this), std::move(arrays), nb::none(),
                                      [&] { return layer_.write_experts(copies); });
  }

  void enqueue(void* stream, const CallArguments& arguments, int deferred_experts) {
    let_go_of_passed_arrays();
    Call call(layer_, arguments, Reader::stream, stream);
    StreamCallOptions options{deferred_experts};
    std::vector<Array> arrays = call.arrays();
    std::erase_if(arrays, [&](const Array& array) { return array.is_freed_in_order_of(stream); });
    if (!arrays.empty()) {
      options.owner = std::make_shared<char>();
      in_use_.push_back({options.owner, std::move(arrays)});
    }
    {
      const WithoutGil released;
      layer_.enqueue(call.batch, Stream(stream), options);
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
    let_go_of_passed_arrays();
    return result;
  }

 private:
  // Arrays that a stream or a graph uses for as long as it keeps the token. The library's threads cannot release them.
  struct InUse {
    std::weak_ptr<const void> token;
    std::vector<Array> arrays;
  };

  // Releasing an array may let another thread in, so the list is not walked meanwhile.
  void let_go_of_passed_arrays() {
    std::list<InUse> passed;
    for (auto next = in_use_.begin(); next != in_use_.end();) {
      if (const auto each = next++; each->token.expired()) passed.splice(passed.end(), in_use_, each);
    }
  }

  PyBackend& backend_;
  nb::object backend_object_;
  nb::object source_;
  std::map<void*, Call> enqueued_;
  std::list<InUse> in_use_;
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
                 nb::handle skipped, bool adds_to_output, bool background) {
  return (self.*Method)({states, ids, weights, output, skipped, adds_to_output, background});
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
  const auto states = "hidden_states"_a.none();
  const auto ids = "expert_ids"_a.none();
  const auto weights = "router_weights"_a.none();
  const auto output = "output"_a = nb::none();
  const auto skipped = "skipped_experts"_a = nb::none();
  const auto adds = "adds_to_output"_a = false;
  const auto background = "background"_a = false;
  nb::class_<PyLayer>(module, "Layer", nb::is_weak_referenceable())
      .def("forward", host_call<nb::object, &PyLayer::forward>, kGuarded, states, ids, weights, nb::kw_only(), output,
           skipped, adds, background)
      .def("submit", host_call<std::unique_ptr<PyFuture>, &PyLayer::submit>, kGuarded, states, ids, weights,
           nb::kw_only(), output, skipped, adds, background)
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
      .def(
          "reset_expert_hits", [](PyLayer& self) { return self.layer().reset_expert_hits(); }, kGuarded)
      .def(
          "drop_experts",
          [](PyLayer& self, const std::vector<int>& experts) {
            const WithoutGil released;
            self.layer().drop_experts(experts);
          },
          kGuarded, "experts"_a)
      .def(
          "load_experts",
          [](PyLayer& self, const PyExperts& source, const std::vector<int>& experts) {
            const WithoutGil released;
            self.layer().load_experts(source.experts, experts);
          },
          kGuarded, "source"_a, "experts"_a)
      .def("write_experts", &PyLayer::write_experts, kGuarded, "copies"_a)
      .def(
          "copy_bytes",
          [](const PyLayer& self, const PyMatrixCopy& copy) {
            const CopyBytes bytes = self.layer().copy_bytes(copy.copy);
            return std::tuple(bytes.codes, bytes.scales, bytes.zero_points);
          },
          kGuarded, "copy"_a)
      .def(
          "counters", [](const PyLayer& self) { return self.layer().counters(); }, kGuarded)
      .def_prop_ro("expert_count", [](const PyLayer& self) { return self.layer().expert_count(); })
      .def_prop_ro("hidden_size", [](const PyLayer& self) { return self.layer().hidden_size(); })
      .def_prop_ro("intermediate_size", [](const PyLayer& self) { return self.layer().intermediate_size(); })
      .def_prop_ro("weight_bytes", [](const PyLayer& self) { return self.layer().weight_bytes(); });
}

}  // namespace hostmoe::python
