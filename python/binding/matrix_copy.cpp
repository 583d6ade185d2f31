// MatrixCopy.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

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

void make_copy(PyMatrixCopy* self, int expert, std::string_view matrix, nb::object codes, nb::object scales,
               nb::object zero_points, int shard, int shards, std::optional<std::string_view> scale_type) {
  MatrixCopy copy{.expert = expert,
                  .matrix = choice<MatrixKind>("matrix", matrix, {"gate", "up", "down"}),
                  .shard = shard,
                  .shards = shards};
  if (scale_type) copy.scale_type = choice<DType>("scale_type", *scale_type, {"f32", "bf16", "f16"});
  new (self) PyMatrixCopy{copy, std::move(codes), std::move(scales), std::move(zero_points)};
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
  nb::class_<PyMatrixCopy>(module, "MatrixCopy")
      .def("__init__", make_copy, kGuarded, "expert"_a, "matrix"_a, "codes"_a = nb::none(), "scales"_a = nb::none(),
           "zero_points"_a = nb::none(), nb::kw_only(), "shard"_a = 0, "shards"_a = 1, "scale_type"_a = nb::none());
}

}  // namespace hostmoe::python
