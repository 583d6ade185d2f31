#include "python/binding/array.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

namespace hostmoe::python {
namespace {

using namespace nb::literals;

// The beginnings of DLPack's DLManagedTensorVersioned and DLPackExchangeAPI, which nanobind does not declare.
struct ManagedTensor {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*release)(ManagedTensor* self);
};

struct ExchangeApi {
  std::array<std::uint32_t, 2> version;
  void* previous;
  void* allocate;
  int (*export_without_sync)(void* object, ManagedTensor** out);
};

constexpr const char* kUnusedCapsule = "dltensor_versioned";

void release_if_unused(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kUnusedCapsule) == 0) return;
  auto* tensor = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kUnusedCapsule));
  if (tensor->release != nullptr) tensor->release(tensor);
}

const ExchangeApi* exchange_api_of(nb::handle object) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  // Unlike getattr, it makes no exception for a type without one, which would cost a microsecond.
  PyObject* capsule = _PyType_Lookup(Py_TYPE(object.ptr()), attribute);
  if (capsule == nullptr || PyCapsule_IsValid(capsule, "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  return api->version[0] == nb::dlpack::major_version ? api : nullptr;
}

// Never synchronizes. By default, exporting a CUDA array makes the default stream wait, which would end a capture.
nb::object exported(nb::handle object, Reader reader) {
  if (const ExchangeApi* api = exchange_api_of(object)) {
    ManagedTensor* tensor = nullptr;
    if (api->export_without_sync(object.ptr(), &tensor) != 0) throw nb::python_error();
    return nb::steal(PyCapsule_New(tensor, kUnusedCapsule, release_if_unused));
  }
  if (reader == Reader::stream && nb::hasattr(object, "__dlpack_device__") &&
      nb::cast<int>(object.attr("__dlpack_device__")()[0]) == nb::device::cuda::value) {
    return object.attr("__dlpack__")("stream"_a = -1);
  }
  return nb::borrow(object);
}

template <class NdArray>
bool import_array(const char* name, nb::handle object, Reader reader, NdArray& out) {
  try {
    return !object.is_none() && nb::try_cast(exported(object, reader), out, false);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    nb::raise_from(error, PyExc_TypeError, "%s cannot be exported through DLPack", name);
  }
}

std::string type_name(nb::dlpack::dtype type) {
  constexpr std::array kKinds = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  return type.code < kKinds.size() ? fmt::format("{}{}", kKinds[type.code], type.bits)
                                   : fmt::format("a float of {} bits", type.bits);
}

std::string shape_name(std::span<const std::int64_t> shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) sizes.push_back(size == Array::kAny ? "any" : std::to_string(size));
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

}  // namespace

Array::Array(const char* name, nb::handle object, Reader reader, bool written) : name_(name) {
  if (nb::ndarray<> writable; written && import_array(name, object, reader, writable)) {
    array_ = nb::ndarray<nb::ro>(writable);
  } else if (!import_array(name, object, reader, array_)) {
    nb::raise_type_error("%s must be an array that DLPack can export, and this %s is not", name,
                         nb::inst_name(object).c_str());
  } else if (written) {
    throw nb::value_error(fmt::format("{} is read-only", name).c_str());
  }
  require_device(reader);
}

// The library refuses pageable memory on a stream. PyTorch's pinned tensors do not always differ from that here.
void Array::require_device(Reader reader) const {
  const int device = array_.device_type();
  if (device == nb::device::cpu::value || device == nb::device::cuda_host::value) return;
  const bool is_cuda = device == nb::device::cuda::value || device == nb::device::cuda_managed::value;
  if (is_cuda && reader == Reader::stream) return;
  throw nb::value_error(fmt::format("{} is on {}, but must be in {} memory", name_,
                                    is_cuda ? "a CUDA device" : fmt::format("a device of DLPack's type {}", device),
                                    reader == Reader::cpu ? "host" : "CUDA or pinned")
                            .c_str());
}

std::int64_t Array::stride_bytes(int dimension) const {
  return array_.stride(dimension) * static_cast<std::int64_t>(array_.itemsize());
}

std::span<const std::byte> Array::bytes() const {
  if (array_.size() == 0) return {};
  std::size_t extent = array_.itemsize();
  for (int i = 0; i < dimensions(); ++i) extent += (size(i) - 1) * stride_bytes(i);
  return {static_cast<const std::byte*>(array_.data()), extent};
}

DType Array::float_type() const {
  if (type() == nb::dtype<float>()) return DType::f32;
  if (type() == kBfloat16) return DType::bf16;
  if (type() == kFloat16) return DType::f16;
  refuse_type("float32, bfloat16 or float16");
}

DType Array::index_type() const {
  if (type() == nb::dtype<std::int32_t>()) return DType::i32;
  if (type() == nb::dtype<std::int64_t>()) return DType::i64;
  refuse_type("int32 or int64");
}

void Array::refuse_type(std::string_view wanted) const {
  throw nb::type_error(fmt::format("{} must be {}, not {}", name_, wanted, type_name(type())).c_str());
}

void Array::require_shape(std::initializer_list<std::int64_t> shape, int first_dense) const {
  const std::span<const std::int64_t> actual(array_.shape_ptr(), array_.ndim());
  if (!std::ranges::equal(shape, actual, [](auto wanted, auto found) { return wanted == kAny || wanted == found; })) {
    throw nb::value_error(
        fmt::format("{} must have the shape {}, not {}", name_, shape_name(shape), shape_name(actual)).c_str());
  }
  std::int64_t dense_stride = 1;
  for (int i = dimensions() - 1; i >= 0 && array_.size() > 0; dense_stride *= size(i--)) {
    if (size(i) == 1 || (i < first_dense ? array_.stride(i) >= dense_stride : array_.stride(i) == dense_stride))
      continue;
    throw nb::value_error(fmt::format("{} must be contiguous, but the stride of its dimension {} is {} and not {}",
                                      name_, i, array_.stride(i), dense_stride)
                              .c_str());
  }
}

void Array::require_aligned() const {
  if (reinterpret_cast<std::uintptr_t>(array_.data()) % array_.itemsize() == 0) return;
  throw nb::value_error(fmt::format("{} is not aligned to its elements", name_).c_str());
}

nb::object new_matrix_like(nb::handle example, std::int64_t rows, std::int64_t columns) {
  static PyObject* const new_empty = PyUnicode_InternFromString("new_empty");
  if (_PyType_Lookup(Py_TYPE(example.ptr()), new_empty) != nullptr) {
    return example.attr(new_empty)(nb::make_tuple(rows, columns));
  }
  // It serves CuPy too, and others that implement __array_function__.
  return nb::module_::import_("numpy").attr("empty_like")(example, "order"_a = "C");
}

}  // namespace hostmoe::python
