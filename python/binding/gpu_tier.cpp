// GpuTier, for the adapters in hostmoe._gpu. Its plain structs cross as tuples, to which that package gives names.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "python/binding/batch_arrays.hpp"
#include "python/binding/binding.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;
using Rates = std::array<double, 7>;
using Layers = Hinted<nb::sequence, const_name("typing.Sequence[Layer]")>;
using Fetch = Hinted<nb::callable, const_name("typing.Callable[[], None]")>;
using Callback = Hinted<nb::callable, const_name("typing.Callable[[int, bytearray, bytearray], None]")>;

constexpr std::string_view kWays[] = {"cpu", "cache", "waves"};

class PyGpuTier {
 public:
  PyGpuTier(const Layers& given, int top_k, int device) : objects_(given.value) {
    for (const nb::handle object : objects_) layers_.push_back(&layer_of(object));
    const WithoutGil released;
    tier_.emplace(layers_, top_k, device);
  }
  PyGpuTier(const PyGpuTier&) = delete;
  PyGpuTier& operator=(const PyGpuTier&) = delete;

  // It waits for a stream, whose work may need the GIL.
  ~PyGpuTier() {
    const WithoutGil released;
    tier_.reset();
  }

  [[nodiscard]] const GpuTier& tier() const { return tier_.value(); }

  template <class Action>
  auto without_gil(AnyStream stream, Action action) {
    const Stream handle(stream_handle(stream));
    const WithoutGil released;
    return action(tier_.value(), handle);
  }

  void set_rates(int layer, const Rates& rates, int most_cache_slots) {
    tier_.value().set_rates(layer, std::bit_cast<GpuRates>(rates), most_cache_slots);
  }

  std::size_t plan_cache(std::size_t budget, bool uses_graphs) { return tier_.value().plan_cache(budget, uses_graphs); }

  bool run_waves(int layer, AnyArray states, AnyArray ids, AnyArray weights, AnyArray output, AnyStream stream,
                 const Fetch& fetch_inputs, const Callback& compute) {
    const BatchArrays call(*layers_.at(layer), {states, ids, weights, output, nb::none()}, Reader::cpu);
    const Stream handle(stream_handle(stream));
    const WithoutGil released;
    const auto fetch = [&] { released.with_gil([&] { fetch_inputs.value(); }); };
    return tier_.value().run_waves(layer, call.batch, handle, fetch, [&](const Wave& wave) {
      released.with_gil([&] {
        compute.value(wave.bank, nb::bytearray(wave.slots.data(), wave.slots.size_bytes()),
                      nb::bytearray(wave.frames.data(), wave.frames.size_bytes()));
      });
    });
  }

 private:
  nb::tuple objects_;
  std::vector<const Layer*> layers_;
  std::optional<GpuTier> tier_;
};

auto describe(const FrameMatrix& matrix) {
  const auto place = [](FrameArray array) { return std::tuple(array.offset, array.bytes); };
  return std::tuple(format_name(matrix.format), matrix.rows, matrix.columns, matrix.bits, matrix.group_rows,
                    matrix.group_columns, matrix.scale_type, place(matrix.codes), place(matrix.scales),
                    place(matrix.zero_points), place(matrix.row_scales), place(matrix.bias));
}

template <void (GpuTier::*Method)(std::span<std::byte>, Stream)>
void set_memory(PyGpuTier& self, std::uintptr_t address, std::size_t bytes, AnyStream stream) {
  self.without_gil(stream, [&](GpuTier& tier, Stream on) {
    (tier.*Method)({std::bit_cast<std::byte*>(address), bytes}, on);
  });
}

}  // namespace

void bind_gpu_tier(nb::module_& module) {
  module.def(
      "_frame_layout",
      [](Hinted<nb::handle, const_name("Layer")> layer) {
        const FrameLayout layout = GpuTier::layout_of(layer_of(layer));
        return std::tuple(describe(layout.gate_up), describe(layout.down), layout.bytes, layout.activation,
                          layout.router_weight_on_input);
      },
      kGuarded, "layer"_a);
  module.def(
      "_split_prompt",
      [](const std::vector<int>& routes, const std::vector<std::uint8_t>& is_on_gpu, const Rates& rates, int frames,
         double round_trip) {
        const PromptSplit split = GpuTier::split(routes, is_on_gpu, std::bit_cast<GpuRates>(rates), frames, round_trip);
        return std::tuple(split.streamed, split.seconds);
      },
      kGuarded, "routes"_a, "is_on_gpu"_a, "rates"_a, "wave_frames"_a, "round_trip"_a);

  final_class<PyGpuTier>(module, "_GpuTier")
      .def(nb::init<const Layers&, int, int>(), kGuarded, "layers"_a, "top_k"_a, "device"_a)
      .def("set_wave_memory", set_memory<&GpuTier::set_wave_memory>, kGuarded, "address"_a, "bytes"_a, "stream"_a)
      .def("set_cache_memory", set_memory<&GpuTier::set_cache_memory>, kGuarded, "address"_a, "bytes"_a, "stream"_a)
      .def(
          "wave_frames", [](const PyGpuTier& self, int layer) { return self.tier().wave_frames(layer); }, "layer"_a)
      .def(
          "upload",
          [](PyGpuTier& self, int layer, const std::vector<int>& experts, AnyStream stream) {
            self.without_gil(stream, [&](GpuTier& tier, Stream on) { tier.upload(layer, experts, on); });
          },
          kGuarded, "layer"_a, "experts"_a, "stream"_a)
      .def(
          "measure",
          [](PyGpuTier& self, int layer, AnyStream stream) {
            return std::bit_cast<Rates>(
                self.without_gil(stream, [&](GpuTier& tier, Stream on) { return tier.measure(layer, on); }));
          },
          kGuarded, "layer"_a, "stream"_a)
      .def("set_rates", &PyGpuTier::set_rates, kGuarded, "layer"_a, "rates"_a, "most_cache_slots"_a)
      .def(
          "way",
          [](const PyGpuTier& self, int layer, std::int64_t tokens, bool is_captured) {
            return kWays[static_cast<int>(self.tier().way(layer, tokens, is_captured))];
          },
          "layer"_a, "tokens"_a, "is_captured"_a)
      .def("run_waves", &PyGpuTier::run_waves, kGuarded, "layer"_a, "hidden_states"_a, "expert_ids"_a,
           "router_weights"_a, "output"_a, "stream"_a, "fetch_inputs"_a, "compute"_a)
      .def("plan_cache", &PyGpuTier::plan_cache, "budget"_a, "uses_graphs"_a)
      .def(
          "cache_place",
          [](const PyGpuTier& self, int layer) {
            const CachePlace place = self.tier().cache_place(layer);
            return std::tuple(place.frames, place.bank, place.table, place.mask);
          },
          kGuarded, "layer"_a)
      .def(
          "step",
          [](PyGpuTier& self, AnyStream stream) {
            self.without_gil(stream, [](GpuTier& tier, Stream on) { tier.step(on); });
          },
          kGuarded, "stream"_a)
      .def(
          "counters",
          [](const PyGpuTier& self) { return std::bit_cast<std::array<std::uint64_t, 5>>(self.tier().counters()); },
          kGuarded);
}

}  // namespace hostmoe::python
