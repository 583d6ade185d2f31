// Activation, Projection, Router, Experts and Checkpoint.
#include <fmt/ranges.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <climits>

#include "python/binding/binding.hpp"
#include "python/binding/gil.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

using KindName = Hinted<std::string_view, const_name("_Kind")>;
using Weights = Hinted<nb::handle, const_name("_Array | Projection")>;
using Path = Hinted<std::filesystem::path, const_name("str | os.PathLike[str]")>;

std::string_view kind_name(const Activation& activation) { return detail::traits_of(activation.kind).name; }

// Experts checks the arrays, since it knows which projection they are.
struct PyProjection {
  nb::object weights;
  std::optional<Format> format{};
  nb::object scales = nb::none();
  nb::object bias = nb::none();
  GuardedDestruction guard{};
};

struct PyRouter {
  Router router;
  std::vector<Array> arrays{};
  GuardedDestruction guard{};
};

Format format_of_elements(const Array& weights, std::optional<Format> stated) {
  constexpr std::array<std::pair<nb::dlpack::dtype, Format>, 5> kFormats = {
      {{nb::dtype<float>(), Format::f32},
       {kFloat16, Format::f16},
       {kBfloat16, Format::bf16},
       {element_type(nb::dlpack::dtype_code::Float8_E4M3FN, 8), Format::fp8},
       {nb::dtype<std::int8_t>(), Format::int8}}};
  for (const auto& [type, format] : kFormats) {
    if (weights.type() == type && stated.value_or(format) == format) return format;
  }
  weights.refuse_type(stated ? fmt::format("uint8 for the format {}", format_name(*stated))
                             : "float32, float16, bfloat16, float8_e4m3fn or int8, unless it has a format");
}

std::span<const float> floats_in(const Array& array, std::initializer_list<std::int64_t> shape) {
  if (array.type() != nb::dtype<float>()) array.refuse_type("float32");
  array.require_shape(shape);
  array.require_aligned();
  return {reinterpret_cast<const float*>(array.bytes().data()), array.bytes().size() / sizeof(float)};
}

void make_router(PyRouter* self, AnyArray weights, AnyArray bias, AnyArray score_bias) {
  PyRouter made;
  const Array matrix = made.arrays.emplace_back("the router's weights", weights.value, Reader::cpu);
  matrix.require_shape({Array::kAny, Array::kAny});
  const int count = static_cast<int>(std::min<std::int64_t>(matrix.size(0), INT_MAX));
  const auto values = [&](const char* name, nb::handle object) {
    return object.is_none() ? std::span<const float>()
                            : floats_in(made.arrays.emplace_back(name, object, Reader::cpu), {count});
  };
  made.router.count = count;
  made.router.weights.format = format_of_elements(matrix, {});
  made.router.weights.data = matrix.bytes();
  made.router.weights.bias = values("the router's bias", bias.value);
  made.router.score_bias = values("score_bias", score_bias.value);
  new (self) PyRouter(std::move(made));
}

struct Names {
  const char* weights;
  const char* scales;
  const char* bias;
};

class ProjectionArrays {
 public:
  ProjectionArrays(Names names, nb::handle argument)
      : names_(names),
        given_(nb::isinstance<PyProjection>(argument) ? nb::cast<PyProjection>(argument)
                                                      : PyProjection{nb::borrow(argument)}),
        weights_(names.weights, given_.weights, Reader::cpu) {
    weights_.require_shape({Array::kAny, Array::kAny, Array::kAny}, 2);
  }

  [[nodiscard]] int size(int dimension) const {
    return static_cast<int>(std::min<std::int64_t>(weights_.size(dimension), INT_MAX));
  }

  Projection describe(int experts, int rows, int columns, std::vector<Array>& kept) const {
    const bool is_raw = weights_.type() == nb::dtype<std::uint8_t>() && given_.format;
    const Format format = is_raw ? *given_.format : format_of_elements(weights_, given_.format);
    weights_.require_shape({experts, rows, is_raw ? raw_row_bytes(format, columns) : columns}, 2);
    kept.push_back(weights_);
    return {.format = format,
            .data = weights_.bytes(),
            .expert_stride = experts > 1 ? static_cast<std::size_t>(weights_.stride_bytes(0)) : 0,
            .scales = floats(names_.scales, given_.scales, experts, rows, true, kept),
            .bias = floats(names_.bias, given_.bias, experts, rows, false, kept),
            .row_stride = rows > 1 ? static_cast<std::size_t>(weights_.stride_bytes(1)) : 0};
  }

 private:
  [[nodiscard]] std::int64_t raw_row_bytes(Format format, int columns) const {
    try {
      return static_cast<std::int64_t>(row_bytes(format, columns));
    } catch (const Error& error) {
      throw nb::value_error(fmt::format("{}: {}", names_.weights, error.what()).c_str());
    }
  }

  static std::span<const float> floats(const char* name, nb::handle object, int experts, int rows, bool may_be_one_each,
                                       std::vector<Array>& kept) {
    if (object.is_none()) return {};
    const Array& array = kept.emplace_back(name, object, Reader::cpu);
    return may_be_one_each && array.dimensions() == 1 ? floats_in(array, {experts}) : floats_in(array, {experts, rows});
  }

  Names names_;
  PyProjection given_;
  Array weights_;
};

void make_experts(PyExperts* self, Weights gate, Weights up, Weights down, const std::optional<Activation>& activation,
                  bool router_weight_on_input, const PyRouter* router, std::string name) {
  const ProjectionArrays ups({"up", "up's scales", "up's bias"}, up);
  const ProjectionArrays downs({"down", "down's scales", "down's bias"}, down);
  PyExperts made{{.count = ups.size(0),
                  .hidden_size = downs.size(1),
                  .intermediate_size = ups.size(1),
                  .activation = activation.value_or(Activation{}),
                  .router_weight_on_input = router_weight_on_input,
                  .name = std::move(name)}};
  Experts& experts = made.experts;
  if (gate.value.is_none() == experts.activation.gated()) {
    throw nb::value_error(fmt::format("gate {} for the activation {}",
                                      gate.value.is_none() ? "is needed" : "must be None",
                                      kind_name(experts.activation))
                              .c_str());
  }
  const auto first = [&](const ProjectionArrays& arrays) {
    return arrays.describe(experts.count, experts.intermediate_size, experts.hidden_size, made.arrays);
  };
  experts.up = first(ups);
  if (!gate.value.is_none()) experts.gate = first({{"gate", "gate's scales", "gate's bias"}, gate});
  experts.down = downs.describe(experts.count, experts.hidden_size, experts.intermediate_size, made.arrays);
  if (router != nullptr) {
    router->arrays.front().require_shape({Array::kAny, experts.hidden_size});
    experts.router = router->router;
    made.arrays.insert(made.arrays.end(), router->arrays.begin(), router->arrays.end());
  }
  new (self) PyExperts(std::move(made));
}

void make_projection(PyProjection* self, AnyArray weights, std::optional<std::string_view> name, AnyArray scales,
                     AnyArray bias) {
  std::optional<Format> format = name ? find_format(*name) : std::nullopt;
  if (name && !format) {
    std::vector<std::string_view> names;
    for (const Format each : all_formats()) names.push_back(format_name(each));
    format = choice<Format>("format", *name, names);
  }
  new (self) PyProjection{nb::borrow(weights.value), format, nb::borrow(scales.value), nb::borrow(bias.value)};
}

// The weights may be anything until Experts has checked them, so only their type is asked for.
std::string describe_projection(const PyProjection& self) {
  std::string text = nb::inst_name(self.weights).c_str();
  if (self.format) text += fmt::format(", format='{}'", format_name(*self.format));
  if (!self.scales.is_none()) text += ", with scales";
  if (!self.bias.is_none()) text += ", with bias";
  return text;
}

std::string describe_router(const PyRouter& self) {
  return fmt::format("count={}, hidden_size={}, format='{}'", self.router.count, self.arrays.front().size(1),
                     format_name(self.router.weights.format));
}

std::string describe_experts(const PyExperts& self) {
  return fmt::format("{}, activation='{}'", describe_sizes(self.experts, self.experts.count),
                     kind_name(self.experts.activation));
}

std::string describe_tensor(const StoredTensor& self) {
  return fmt::format("{}, type={}, shape={}", in_quotes(self.name), in_quotes(self.type), self.shape);
}

// A Hugging Face model goes by its folder.
std::string describe_checkpoint(const Checkpoint& self) {
  std::filesystem::path path = self.files().front();
  if (path.extension() == ".json" || path.extension() == ".safetensors") path = path.parent_path();
  return fmt::format("{}, layers={}", in_quotes(path.string()), self.layers().size());
}

void bind_activation(nb::module_& module) {
  std::vector<std::string_view> names;
  for (const auto& traits : detail::kActivations) names.push_back(traits.name);
  declare_literal(module, "_Kind", names);
  final_class<Activation>(module, "Activation",
                          "What turns the products of gate and up into the input of down.\n\nA limit of 0 means 7 for "
                          "swiglu_oai, and otherwise none.")
      .def(
          "__init__",
          [names](Activation* self, KindName kind, float limit, float alpha) {
            new (self) Activation{choice<ActivationKind>("kind", kind, names), limit, alpha};
          },
          kGuarded, "kind"_a = "swiglu", nb::kw_only(), "limit"_a = 0.0, "alpha"_a = 1.702)
      .def_prop_ro("kind", [](const Activation& self) { return KindName{kind_name(self)}; })
      .def_ro("limit", &Activation::limit)
      .def_ro("alpha", &Activation::alpha)
      .def("__repr__", repr_with<Activation>([](const Activation& self) {
             return fmt::format("'{}', limit={}, alpha={}", kind_name(self), self.limit, self.alpha);
           }));
}

void bind_checkpoint(nb::module_& module) {
  final_class<StoredTensor>(module, "StoredTensor",
                            "A tensor, or one expert's part of one, exactly as the file has it.")
      .def("__repr__", repr_with<StoredTensor>(describe_tensor))
      .def_ro("name", &StoredTensor::name)
      .def_ro("type", &StoredTensor::type)
      .def_ro("shape", &StoredTensor::shape, kGuarded)
      .def_prop_ro("data", [](const StoredTensor& self) { return nb::bytes(self.bytes.data(), self.bytes.size()); });
  final_class<Checkpoint>(module, "Checkpoint",
                          "A GGUF model or a Hugging Face folder. Opening it reads only its headers.")
      .def(
          "__init__",
          [](Checkpoint* self, const Path& path) {
            const WithoutGil released;
            new (self) Checkpoint(Checkpoint::open(path));
          },
          kGuarded, "path"_a)
      .def("__repr__", repr_with<Checkpoint>(describe_checkpoint))
      .def_prop_ro("files", &Checkpoint::files, kGuarded)
      .def_prop_ro("layers", &Checkpoint::layers, kGuarded, "Those that have routed experts.")
      .def_prop_ro("top_k", &Checkpoint::top_k)
      .def(
          "experts",
          [](const Checkpoint& self, int layer, const std::optional<Activation>& activation) {
            const WithoutGil released;
            return PyExperts{self.experts(layer, activation)};
          },
          kGuarded, "layer"_a, "activation"_a = nb::none(),
          "Maps one layer's experts. An activation replaces the architecture's, and is needed for an unknown one.")
      .def(
          "tensors",
          [](const Checkpoint& self, int layer, int expert) {
            const WithoutGil released;
            return self.tensors(layer, expert);
          },
          kGuarded, "layer"_a, "expert"_a, "Copies of all that the files hold for one expert.");
}

}  // namespace

std::string describe_sizes(const Experts& experts, int count) {
  return fmt::format("{}experts={}, hidden_size={}, intermediate_size={}",
                     experts.name.empty() ? "" : in_quotes(experts.name) + ", ", count, experts.hidden_size,
                     experts.intermediate_size);
}

void bind_weights(nb::module_& module) {
  bind_activation(module);
  final_class<PyProjection>(
      module, "Projection",
      "Weights with a format, scales or a bias.\n\n"
      "With a format such as 'q4_k', `weights` is uint8 [experts, outputs, bytes in a row].\n"
      "`scales` is float32 [experts] or [experts, outputs], and `bias` float32 [experts, outputs].")
      .def("__repr__", repr_with<PyProjection>(describe_projection))
      .def("__init__", make_projection, kGuarded, "weights"_a, "format"_a = nb::none(), nb::kw_only(),
           "scales"_a = nb::none(), "bias"_a = nb::none());
  final_class<PyRouter>(module, "Router",
                        "What picks a layer's experts. It is used only to guess them a layer early.\n\n"
                        "`weights` is [experts, hidden], in floats, and both biases are float32 [experts].\n"
                        "`score_bias` is added to the sigmoid of the product, as in DeepSeek-V3.")
      .def("__repr__", repr_with<PyRouter>(describe_router))
      .def("__init__", make_router, kGuarded, "weights"_a, nb::kw_only(), "bias"_a = nb::none(),
           "score_bias"_a = nb::none());
  final_class<PyExperts>(module, "Experts",
                         "Describes a layer's weights, without copying them.\n\n"
                         "gate and up are [experts, intermediate, hidden], and down [experts, hidden, intermediate].\n"
                         "A bare array is float32, float16, bfloat16, float8_e4m3fn or int8, with contiguous rows.\n"
                         "`name`, such as 'layer 3', appears in errors, in traces and in the files of HOSTMOE_WATCH.")
      .def("__init__", make_experts, kGuarded, "gate"_a.none(), "up"_a, "down"_a, nb::kw_only(),
           "activation"_a = nb::none(), "router_weight_on_input"_a = false, "router"_a = nb::none(), "name"_a = "")
      .def("__repr__", repr_with<PyExperts>(describe_experts))
      .def_prop_ro("count", [](const PyExperts& self) { return self.experts.count; })
      .def_prop_ro("hidden_size", [](const PyExperts& self) { return self.experts.hidden_size; })
      .def_prop_ro("intermediate_size", [](const PyExperts& self) { return self.experts.intermediate_size; })
      .def_prop_ro("has_router", [](const PyExperts& self) { return self.experts.router.count > 0; })
      .def_prop_ro(
          "includes_router_scales", [](const PyExperts& self) { return self.experts.includes_router_scales; },
          "Whether they apply the router's scale for each expert, as Gemma 4's do in GGUF. Leave it out then.")
      .def_prop_ro(
          "activation", [](const PyExperts& self) { return self.experts.activation; }, kGuarded);
  bind_checkpoint(module);
}

}  // namespace hostmoe::python
