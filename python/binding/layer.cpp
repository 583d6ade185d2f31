// Layer.
#include <dlfcn.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <list>
#include <map>
#include <memory>

#include "base/errors.hpp"
#include "integrations/openmp.hpp"
#include "python/binding/batch_arrays.hpp"
#include "python/binding/binding.hpp"
#include "python/binding/future.hpp"
#include "python/binding/gil.hpp"
#include "settings/table.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

// The runtime in the global scope, where PyTorch puts its own once it is imported. A wheel carries another.
// The caller holds the GIL.
integrations::OpenMp global_openmp() {
  static void* const process = dlopen(nullptr, RTLD_NOW);
  static integrations::OpenMp runtime;
  if (!runtime.found()) runtime = integrations::OpenMp(process);
  return runtime;
}

class PyLayer {
 public:
  PyLayer(PyBackend& backend, Layer layer, nb::object source, std::string options, std::string description)
      : backend_(backend),
        backend_object_(nb::find(backend)),
        source_(std::move(source)),
        options_(std::move(options)),
        description_(std::move(description)),
        layer_(std::move(layer)) {}

  [[nodiscard]] const Layer& layer() const { return layer_; }
  [[nodiscard]] Layer& layer() { return layer_; }
  [[nodiscard]] const std::string& options() const { return options_; }
  [[nodiscard]] std::string description() const { return description_; }

  [[nodiscard]] nb::object forward(const BatchArguments& arguments) const {
    const BatchArrays call(layer_, arguments, Reader::blocking_call);
    backend_.note_call(false);
    const integrations::OpenMp openmp = backend_.shares_cores ? global_openmp() : integrations::OpenMp();
    {
      const WithoutGil released;
      openmp.run(*backend_.backend, backend_.replaceable_workers, [&] { layer_.forward(call.batch); });
    }
    return call.result;
  }

  [[nodiscard]] std::unique_ptr<PyFuture> submit(const BatchArguments& arguments) const {
    const BatchArrays call(layer_, arguments, Reader::cpu);
    backend_.note_call(false);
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

  void enqueue(void* stream, const BatchArguments& arguments, int deferred_experts) {
    let_go_of_passed_arrays();
    BatchArrays call(layer_, arguments, Reader::stream, stream);
    backend_.note_call(true);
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
    if (found == enqueued_.end()) throw invalid_argument("this layer has no batch on that stream");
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
  std::string options_;
  std::string description_;
  std::map<void*, BatchArrays> enqueued_;
  std::list<InUse> in_use_;
  Layer layer_;  // It must be destroyed before the members that it reads.
  GuardedDestruction guard_;
};

template <class Result, Result (PyLayer::*Method)(const BatchArguments&) const>
Result host_call(const PyLayer& self, nb::handle states, nb::handle ids, nb::handle weights, nb::handle output,
                 nb::handle skipped, bool adds_to_output, bool background) {
  return (self.*Method)({states, ids, weights, output, skipped, adds_to_output, background});
}

void enqueue(PyLayer& self, nb::handle stream, nb::handle states, nb::handle ids, nb::handle weights, nb::handle output,
             nb::handle skipped, int deferred_experts) {
  self.enqueue(stream_handle(stream), {states, ids, weights, output, skipped}, deferred_experts);
}

constexpr const char* kLayerHelp = R"(
Packed experts. For each token, a call sums `router_weight * expert(hidden_state)` over its slots.

hidden_states and output are [tokens, hidden], and router_weights [tokens, top_k], in float32, bfloat16 or float16.
expert_ids is [tokens, top_k] in int32 or int64; -1 or the expert count marks an unused slot. skipped_experts is
bool or uint8 [experts]. Without `output`, one like hidden_states is made. No gradient is recorded.

Arrays come through DLPack without a copy, so they must be contiguous. A wrong element type, or something that is no
array, raises TypeError. A wrong shape, stride or device raises ValueError, as does an output that is read-only or
overlaps an input. A bad expert id raises Error. Calls release the GIL, and Ctrl-C cancels `forward`.)";

constexpr const char* kEnqueueHelp = R"(
Puts a call on a CUDA stream. Its arrays are device or pinned memory; with pinned states, give an output.

The layer keeps host arrays, and tensors while another stream is current, until the stream has passed the join
or the graph is gone. Other tensors are safe from their allocator once `join` returns, if they were made on this
stream. A graph needs those to live as long as it does, or to come from its own pool.)";

}  // namespace

void* stream_handle(nb::handle stream) {
  const nb::object number =
      nb::isinstance<nb::int_>(stream) ? nb::borrow(stream) : nb::getattr(stream, "cuda_stream", stream);
  std::uintptr_t handle = 0;
  if (!nb::try_cast(number, handle, false))
    throw nb::type_error("stream must be a torch.cuda.Stream, or a CUDA stream's handle as an integer");
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

const Layer& layer_of(nb::handle object) {
  if (!nb::isinstance<PyLayer>(object)) throw nb::type_error("a layer must be a hostmoe.Layer");
  return nb::cast<const PyLayer&>(object).layer();
}

nb::object wrap_layer(PyBackend& backend, Layer layer, nb::object source, std::string options,
                      std::string description) {
  return nb::cast(std::make_unique<PyLayer>(backend, std::move(layer), std::move(source), std::move(options),
                                            std::move(description)));
}

void bind_layer(nb::module_& module) {
  const auto states = "hidden_states"_a.none();
  const auto ids = "expert_ids"_a.none();
  const auto weights = "router_weights"_a.none();
  const auto output = "output"_a = nb::none();
  const auto skipped = "skipped_experts"_a = nb::none();
  const auto adds = "adds_to_output"_a = false;
  const auto background = "background"_a = false;
  // These arrays accept None only so that our error can name them. nanobind would show that, so we write the
  // signatures.
  const auto signature = [](std::string_view start, std::string_view array, std::string_view end) {
    return fmt::format(
        "def {0}, hidden_states: {1}, expert_ids: _Array, router_weights: _Array, *, "
        "output: {1} | None = None, skipped_experts: _Array | None = None, {2}",
        start, array, end);
  };
  const std::string flags = "adds_to_output: bool = False, background: bool = False)";
  final_class<PyLayer>(module, "Layer", nb::is_weak_referenceable(), kLayerHelp)
      .def("__repr__", repr_with<PyLayer>(std::mem_fn(&PyLayer::description)))
      .def("forward", host_call<nb::object, &PyLayer::forward>, kGuarded, states, ids, weights, nb::kw_only(), output,
           skipped, adds, background, nb::sig(signature("forward(self", "_A", flags + " -> _A").c_str()),
           "Computes arrays in host memory, and returns the output. Other calls overtake one in the background.")
      .def("submit", host_call<std::unique_ptr<PyFuture>, &PyLayer::submit>, kGuarded, states, ids, weights,
           nb::kw_only(), output, skipped, adds, background,
           nb::sig(signature("submit(self", "_Array", flags + " -> Future").c_str()),
           "Starts the same. The inputs must stay unchanged until the future is ready.")
      .def("enqueue", enqueue, kGuarded, "stream"_a, states, ids, weights, nb::kw_only(), output, skipped,
           "deferred_experts"_a = 0, kEnqueueHelp,
           nb::sig(signature("enqueue(self, stream: int | _TorchStream", "_Array", "deferred_experts: int = 0) -> None")
                       .c_str()))
      .def(
          "join", [](PyLayer& self, AnyStream stream) { return AnyResult{self.join(stream_handle(stream))}; }, kGuarded,
          "stream"_a, "Makes the stream wait for that call, and returns its output at once.")
      .def(
          "fetch",
          [](const PyLayer& self, const std::vector<int>& experts) {
            const Layer& layer = self.layer();
            const WithoutGil released;
            layer.fetch(experts);
          },
          kGuarded, "experts"_a,
          "For a layer in place, starts reading these experts from disk, if they are not in memory.")
      .def(
          "expect", [](const PyLayer& self, const std::vector<int>& experts) { self.layer().expect(experts); },
          kGuarded, "experts"_a,
          "Says which experts the next call will probably use, the likeliest first, so that idle workers read them.")
      .def(
          "expert_hits", [](const PyLayer& self) { return self.layer().expert_hits(); }, kGuarded,
          "For each expert, how many slots have named it since the load.")
      .def(
          "reset_expert_hits", [](PyLayer& self) { return self.layer().reset_expert_hits(); }, kGuarded,
          "Returns the same, and counts from 0 again.")
      .def(
          "drop_experts",
          [](PyLayer& self, const std::vector<int>& experts) {
            const WithoutGil released;
            self.layer().drop_experts(experts);
          },
          kGuarded, "experts"_a,
          "Leaves these out from now on, and frees their memory. It waits for the layer's earlier calls.")
      .def(
          "load_experts",
          [](PyLayer& self, const PyExperts& source, const std::vector<int>& experts) {
            const WithoutGil released;
            self.layer().load_experts(source.experts, experts);
          },
          kGuarded, "source"_a, "experts"_a,
          "Takes experts that were dropped or left out, from what the layer was loaded from.")
      .def("write_experts", &PyLayer::write_experts, kGuarded, "copies"_a,
           "Starts writing matrices into the caller's memory, in their checkpoint's encoding.")
      .def(
          "copy_bytes",
          [](const PyLayer& self, const PyMatrixCopy& copy) {
            const CopyBytes bytes = self.layer().copy_bytes(copy.copy);
            return std::tuple(bytes.codes, bytes.scales, bytes.zero_points);
          },
          kGuarded, "copy"_a, "The sizes that its codes, scales and zero points must have.")
      .def(
          "counters", [](const PyLayer& self) { return self.layer().counters(); }, kGuarded)
      .def_prop_ro("_options", &PyLayer::options)
      .def_prop_ro("expert_count", [](const PyLayer& self) { return self.layer().expert_count(); })
      .def_prop_ro("hidden_size", [](const PyLayer& self) { return self.layer().hidden_size(); })
      .def_prop_ro("intermediate_size", [](const PyLayer& self) { return self.layer().intermediate_size(); })
      .def_prop_ro(
          "layout", [](const PyLayer& self) { return settings::name_of(self.layer().layout()); },
          "How it holds its weights: 'packed', 'in_place', or 'widened' if any projection is.")
      .def_prop_ro(
          "extra_bytes", [](const PyLayer& self) { return self.layer().extra_bytes(); },
          "How much of weight_bytes widening has added.")
      .def_prop_ro("weight_bytes", [](const PyLayer& self) { return self.layer().weight_bytes(); });
}

}  // namespace hostmoe::python
