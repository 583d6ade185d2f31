// MatrixCopy.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <bit>

#include "python/binding/binding.hpp"

namespace hostmoe::python {
namespace {

using namespace nb::literals;

std::span<std::byte> memory_of(const char* name, nb::handle object, std::size_t bytes, std::vector<Array>& kept) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::int_>(object)) return {std::bit_cast<std::byte*>(nb::cast<std::uintptr_t>(object)), bytes};
  const Array& array = kept.emplace_back(name, object, Reader::cpu, true);
  array.require_dense();
  if (array.bytes().size() != bytes)
    throw nb::value_error(fmt::format("{} must have {} bytes, not {}", name, bytes, array.bytes().size()).c_str());
  return {const_cast<std::byte*>(array.bytes().data()), bytes};
}

constexpr std::array<std::string_view, 3> kMatrixNames = {"gate", "up", "down"};

using MatrixName = Hinted<std::string_view, const_name("typing.Literal['gate', 'up', 'down']")>;
using ScaleType = Hinted<std::optional<std::string_view>, const_name("typing.Literal['f32', 'bf16', 'f16']")>;
using Destination = Hinted<nb::object, const_name("_Array | int")>;

void make_copy(PyMatrixCopy* self, int expert, MatrixName matrix, const Destination& codes, const Destination& scales,
               const Destination& zero_points, int shard, int shards, ScaleType scale_type) {
  MatrixCopy copy{
      .expert = expert, .matrix = choice<MatrixKind>("matrix", matrix, kMatrixNames), .shard = shard, .shards = shards};
  if (scale_type.value) copy.scale_type = choice<DType>("scale_type", *scale_type.value, {"f32", "bf16", "f16"});
  new (self) PyMatrixCopy{copy, codes, scales, zero_points};
}

std::string describe_copy(const PyMatrixCopy& self) {
  const MatrixCopy& copy = self.copy;
  return fmt::format("expert={}, matrix='{}', shard={}, shards={}", copy.expert,
                     kMatrixNames[static_cast<int>(copy.matrix)], copy.shard, copy.shards);
}

}  // namespace

MatrixCopy PyMatrixCopy::with_arrays(const Layer& layer, std::vector<Array>& kept) const {
  const CopyBytes bytes = layer.copy_bytes(copy);
  MatrixCopy whole = copy;
  whole.codes = memory_of("codes", codes, bytes.codes, kept);
  whole.scales = memory_of("scales", scales, bytes.scales, kept);
  whole.zero_points = memory_of("zero_points", zero_points, bytes.zero_points, kept);
  return whole;
}

void bind_matrix_copy(nb::module_& module) {
  final_class<PyMatrixCopy>(module, "MatrixCopy",
                            "Asks Layer.write_experts for one matrix, as the C++ MatrixCopy does.\n\n"
                            "Each array is contiguous host memory of any element type, or its address,\nof the size "
                            "that Layer.copy_bytes gives.")
      .def("__repr__", repr_with<PyMatrixCopy>(describe_copy))
      .def("__init__", make_copy, kGuarded, "expert"_a, "matrix"_a, "codes"_a = nb::none(), "scales"_a = nb::none(),
           "zero_points"_a = nb::none(), nb::kw_only(), "shard"_a = 0, "shards"_a = 1, "scale_type"_a = nb::none());
}

}  // namespace hostmoe::python
