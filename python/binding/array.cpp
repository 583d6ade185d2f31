#include "python/binding/array.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

namespace hostmoe::python {

namespace {

using namespace nb::literals;

// An attribute that an array's type may have. Unlike getattr, nb::type_lookup makes no exception if it is missing,
// which would cost a microsecond. On the stable ABI it does make some, so the last answer that cannot change is kept.
class TypeAttribute {
 public:
  explicit TypeAttribute(const char* name) : name_(PyUnicode_InternFromString(name)) {}

  [[nodiscard]] nb::handle name() const { return name_; }

  // The result is invalid if the type has no such attribute. The caller holds the GIL.
  nb::object of(nb::handle object) {
    const nb::handle type = object.type();
    if (type.is(known_to_lack_)) return {};
    nb::object value = nb::type_lookup(type, name_);
    const bool is_static = (PyType_GetFlags(Py_TYPE(object.ptr())) & Py_TPFLAGS_HEAPTYPE) == 0;
    if (!value.is_valid() && is_static) known_to_lack_ = type;  // Such a type, as NumPy's, never changes or dies.
    return value;
  }

 private:
  nb::handle name_;
  nb::handle known_to_lack_;
};

const DLPackExchangeAPI* exchange_api_of(nb::handle object) {
  static TypeAttribute attribute("__dlpack_c_exchange_api__");
  const nb::object capsule = attribute.of(object);
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->header.version.major == DLPACK_MAJOR_VERSION ? api : nullptr;
}

// nanobind has a declaration of its own for the same struct.
nb::dlpack::dltensor as_nanobind(const DLTensor& tensor) { return std::bit_cast<nb::dlpack::dltensor>(tensor); }

// By default, exporting a CUDA array makes the default stream wait, which would end a capture.
nb::object without_synchronizing(nb::handle object, Reader reader) {
  if (reader == Reader::stream && nb::hasattr(object, "__dlpack_device__") &&
      nb::cast<int>(object.attr("__dlpack_device__")()[0]) == nb::device::cuda::value) {
    return object.attr("__dlpack__")("stream"_a = -1);
  }
  return nb::borrow(object);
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
  bool writable = false;
  try {
    api_ = exchange_api_of(object);
    writable = api_ != nullptr ? import_through_c(*api_, object, reader == Reader::blocking_call && !written)
                               : import_through_python(object, reader, written);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    nb::raise_from(error, PyExc_TypeError, "%s cannot be exported through DLPack", name);
  }
  if (written && !writable) throw nb::value_error(fmt::format("{} is read-only", name).c_str());
  require_device(reader);
}

// DLPack's C interface never synchronizes a stream, and takes a fraction of the time that a call of __dlpack__ does.
bool Array::import_through_c(const DLPackExchangeAPI& api, nb::handle object, bool borrows) {
  if (borrows && api.dltensor_from_py_object_no_sync != nullptr) {
    DLTensor borrowed;
    if (api.dltensor_from_py_object_no_sync(object.ptr(), &borrowed) != 0) throw nb::python_error();
    tensor_ = as_nanobind(borrowed);
    return false;
  }
  DLManagedTensorVersioned* managed = nullptr;
  if (api.managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) throw nb::python_error();
  if (managed->deleter != nullptr) owner_ = std::shared_ptr<DLManagedTensorVersioned>(managed, managed->deleter);
  tensor_ = as_nanobind(managed->dl_tensor);
  return (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
}

bool Array::import_through_python(nb::handle given, Reader reader, bool written) {
  // PyTorch's __dlpack__ refuses a tensor that records gradients, though its C interface exports one.
  static TypeAttribute detach("detach");
  const nb::object object = detach.of(given).is_valid() && nb::hasattr(given, "requires_grad")
                                ? given.attr(detach.name())()
                                : nb::borrow(given);
  const auto array = std::make_shared<nb::ndarray<nb::ro>>();
  nb::ndarray<> writable;
  if (written && nb::try_cast(without_synchronizing(object, reader), writable, false)) {
    *array = nb::ndarray<nb::ro>(writable);
  } else if (object.is_none() || !nb::try_cast(without_synchronizing(object, reader), *array, false)) {
    nb::raise_type_error("%s must be an array that DLPack can export, and this %s is not", name_,
                         nb::inst_name(object).c_str());
  }
  tensor_ = {.data = const_cast<void*>(array->data()),
             .device = {array->device_type(), array->device_id()},
             .ndim = static_cast<std::int32_t>(array->ndim()),
             .dtype = array->dtype(),
             .shape = const_cast<std::int64_t*>(array->shape_ptr()),
             .strides = const_cast<std::int64_t*>(array->stride_ptr())};
  owner_ = array;
  return writable.is_valid();
}

bool Array::empty() const { return std::count(tensor_.shape, tensor_.shape + tensor_.ndim, 0) > 0; }

// PyTorch does not always mark a pinned tensor as such, so it is left to the library to refuse pageable memory on a
// stream.
void Array::require_device(Reader reader) const {
  const int device = tensor_.device.device_type;
  if (device == nb::device::cpu::value || device == nb::device::cuda_host::value) return;
  const bool is_cuda = device == nb::device::cuda::value || device == nb::device::cuda_managed::value;
  if (is_cuda && reader == Reader::stream) return;
  throw nb::value_error(fmt::format("{} is on {}, but must be in {} memory", name_,
                                    is_cuda ? "a CUDA device" : fmt::format("a device of DLPack's type {}", device),
                                    reader == Reader::stream ? "CUDA or pinned" : "host")
                            .c_str());
}

std::int64_t Array::stride_bytes(int dimension) const { return tensor_.strides[dimension] * element_size(); }

std::span<const std::byte> Array::bytes() const {
  if (empty()) return {};
  std::size_t extent = element_size();
  for (int i = 0; i < dimensions(); ++i) extent += (size(i) - 1) * stride_bytes(i);
  return {data(), extent};
}

// A library that does not tell its current stream is trusted: a graph that kept all its arrays would fill the GPU.
bool Array::is_freed_in_order_of(void* stream) const {
  if (!owner_) return true;
  if (!is_on_device()) return false;
  if (api_ == nullptr) return true;
  void* current = nullptr;
  if (api_->current_work_stream(kDLCUDA, tensor_.device.device_id, &current) != 0) throw nb::python_error();
  return current == stream;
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
  const std::span<const std::int64_t> actual(tensor_.shape, tensor_.ndim);
  if (!std::ranges::equal(shape, actual, [](auto wanted, auto found) { return wanted == kAny || wanted == found; })) {
    throw nb::value_error(
        fmt::format("{} must have the shape {}, not {}", name_, shape_name(shape), shape_name(actual)).c_str());
  }
  require_dense(first_dense);
}

void Array::require_dense(int first_dense) const {
  std::int64_t dense_stride = 1;
  for (int i = dimensions() - 1; i >= 0 && !empty(); dense_stride *= size(i--)) {
    if (size(i) == 1 || (i < first_dense ? tensor_.strides[i] >= dense_stride : tensor_.strides[i] == dense_stride))
      continue;
    throw nb::value_error(fmt::format("{} must be contiguous, but the stride of its dimension {} is {} and not {}",
                                      name_, i, tensor_.strides[i], dense_stride)
                              .c_str());
  }
}

void Array::require_aligned() const {
  if (reinterpret_cast<std::uintptr_t>(data()) % element_size() == 0) return;
  throw nb::value_error(fmt::format("{} is not aligned to its elements", name_).c_str());
}

nb::object new_matrix_like(nb::handle example, std::int64_t rows, std::int64_t columns) {
  static TypeAttribute new_empty("new_empty");
  if (new_empty.of(example).is_valid()) {
    return example.attr(new_empty.name())(nb::make_tuple(rows, columns));
  }
  // It serves CuPy too, and others that implement __array_function__.
  return nb::module_::import_("numpy").attr("empty_like")(example, "order"_a = "C");
}

}  // namespace hostmoe::python
